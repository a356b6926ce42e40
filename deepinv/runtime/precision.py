"""The number formats of a job, and the optimiser step that goes with them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.runtime.state import State, fill

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def fastest_format(device: torch.device) -> str:
    """bf16 where the hardware computes in it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    is_native = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if device.type == "cpu" and is_native else "fp32"


def sent(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """``x`` on ``device``. A copy from the host does not wait for the device's queue to empty."""
    return x.to(device, dtype or x.dtype, non_blocking=x.is_cpu)


@dataclass(frozen=True)
class Precision:
    """``name`` is fp64, fp32, bf16 or fp16. The last two autocast around float32 weights."""

    name: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.name == "fp64" else torch.float32

    @property
    def half(self) -> torch.dtype | None:
        return _HALF.get(self.name)

    def place(self, x: Tensor) -> Tensor:
        return sent(x, self.device, self.dtype)

    def from_bytes(self, images: Tensor) -> Tensor:
        """Stored images as models take them: placed, and in [0, 1]."""
        return self.place(images) / 255

    def autocast(self) -> torch.autocast:
        # Cached casts made under no_grad would cut a later pass off from the weights.
        half = self.half
        return torch.autocast(self.device.type, half, half is not None, cache_enabled=False)


def adam(
    parameters: Sequence[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.999), **more: Any
) -> torch.optim.Optimizer:
    """AdamW, without decay unless given. It is one kernel where the tensors allow."""
    layouts = torch.contiguous_format, torch.channels_last
    fused = all(
        one.device.type in ("cpu", "cuda")
        and one.is_floating_point()
        and any(one.is_contiguous(memory_format=layout) for layout in layouts)
        for one in parameters
    )
    return torch.optim.AdamW(parameters, lr, betas, fused=fused, **{"weight_decay": 0.0, **more})


class Descent:
    """An optimiser, with loss scaling where the precision needs it.

    ``sharded`` is the group of an optimiser whose parameters are this rank's alone. They get world
    size times their one-process gradient, which is divided out.
    """

    def __init__(
        self, optimiser: torch.optim.Optimizer, precision: Precision, sharded: Group | None = None
    ) -> None:
        self.optimiser, self._sharded = optimiser, sharded or Group()
        self._scaler = torch.amp.GradScaler(
            precision.device.type, init_scale=2.0**10, enabled=precision.name == "fp16"
        )
        # The ranks' gradients mix, so they must keep one scale: this overflows on all or on none.
        self._alarm = None
        if self._scaler.is_enabled() and self._sharded.size > 1:
            self._alarm = precision.place(torch.zeros(1))
            optimiser.add_param_group({"params": [self._alarm]})

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self, loss: Tensor) -> None:
        self.scaled(loss).backward()
        self.update()

    def update(self, adjust: Callable[[], None] | None = None) -> None:
        """Step along the gradients that scaled losses have left. ``adjust`` sees them unscaled."""
        if self._sharded.size > 1:
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            torch._foreach_div_(gradients, self._sharded.size)
            if self._alarm is not None:
                zero_or_nan = torch.stack([(0 * gradient).sum() for gradient in gradients]).sum()
                self._alarm.grad = gather(zero_or_nan[None], self._sharded).sum(0)
        if adjust is not None:
            self._scaler.unscale_(self.optimiser)
            adjust()
        self._scaler.step(self.optimiser)
        self._scaler.update()
        self.optimiser.zero_grad()

    def state_dict(self) -> State:
        """The parameters, with what the optimiser and the loss scaling remember."""
        weights = [{"value": one, **self.optimiser.state.get(one, {})} for one in self._weights]
        return {"weights": weights, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        is_fused = self.optimiser.defaults["fused"]
        for weight, saved in zip(self._weights, state["weights"], strict=True):
            averages = {k: torch.empty_like(weight) for k in saved.keys() - {"value", "step"}}
            fill([weight, *averages.values()], [saved[key] for key in ("value", *averages)])
            self.forget([weight])
            if averages:
                step = saved["step"].to(weight.device if is_fused else "cpu", copy=True)
                self.optimiser.state[weight] = {"step": step, **averages}
        self._scaler.load_state_dict(state["scaler"])

    @property
    def _weights(self) -> list[Tensor]:
        weights = (one for group in self.optimiser.param_groups for one in group["params"])
        return [weight for weight in weights if weight is not self._alarm]

    def set_lr(self, lr: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = lr

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Drop the momentum of parameters that were drawn anew."""
        for parameter in parameters:
            self.optimiser.state.pop(parameter, None)
