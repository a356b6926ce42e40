"""The number formats of a job, and the optimiser step that goes with them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """``name`` is fp64, fp32, bf16 or fp16. The last two autocast around float32 weights."""

    name: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.name == "fp64" else torch.float32

    def place(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype)

    def from_bytes(self, images: Tensor) -> Tensor:
        """Stored images as models take them: placed, and in [0, 1]."""
        return self.place(images) / 255

    def autocast(self) -> torch.autocast:
        # Cached casts made under no_grad would cut a later pass off from the weights.
        half = _HALF.get(self.name)
        return torch.autocast(self.device.type, half, half is not None, cache_enabled=False)


class Descent:
    """An optimiser, with loss scaling where the precision needs it."""

    def __init__(self, optimiser: torch.optim.Optimizer, precision: Precision) -> None:
        self.optimiser = optimiser
        self._scaler = torch.amp.GradScaler(
            precision.device.type, init_scale=2.0**10, enabled=precision.name == "fp16"
        )

    def step(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimiser)
        self._scaler.update()
        self.optimiser.zero_grad()

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Drop the momentum of parameters that were drawn anew."""
        for parameter in parameters:
            self.optimiser.state.pop(parameter, None)
