"""AdamW, and an optimiser step with loss scaling over sharded parameters."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.precision import Precision
from deepinv.execution.state import State, fill
from deepinv.torch_internals import divide_all

WEIGHT_KEY = "value"  # under which a saved state holds a weight, beside its averages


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


class ScaledOptimizer:
    """An optimiser, with loss scaling where the precision needs it.

    ``sharded`` is the group of an optimiser whose parameters are this rank's alone. They get world
    size times their one-process gradient, which is divided out.
    """

    def __init__(
        self, inner: torch.optim.Optimizer, precision: Precision, sharded: Group | None = None
    ) -> None:
        self._inner, self._sharded = inner, sharded or Group()
        self._scaler = torch.amp.GradScaler(
            precision.device.type, init_scale=2.0**10, enabled=precision.name == "fp16"
        )
        # The ranks' gradients mix, so they must keep one scale: this overflows on all or on none.
        self._alarm = None
        if self._scaler.is_enabled() and self._sharded.size > 1:
            self._alarm = precision.place(torch.zeros(1))
            inner.add_param_group({"params": [self._alarm]})

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self, loss: Tensor) -> None:
        self.scaled(loss).backward()
        self.update()

    def update(self, adjust: Callable[[], None] | None = None) -> None:
        """Step along the gradients that scaled losses have left. ``adjust`` sees them unscaled."""
        if self._sharded.size > 1:
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            divide_all(gradients, self._sharded.size)
            if self._alarm is not None:
                zero_or_nan = torch.stack([(0 * gradient).sum() for gradient in gradients]).sum()
                self._alarm.grad = gather(zero_or_nan[None], self._sharded).sum(0)
        if adjust is not None:
            self._scaler.unscale_(self._inner)
            adjust()
        self._scaler.step(self._inner)
        self._scaler.update()
        self._inner.zero_grad()

    def state_dict(self) -> State:
        """The parameters, with what the optimiser and the loss scaling remember."""
        weights = [{WEIGHT_KEY: one, **self._inner.state.get(one, {})} for one in self._weights]
        return {"weights": weights, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        is_fused = self._inner.defaults["fused"]
        for weight, saved in zip(self._weights, state["weights"], strict=True):
            averages = {
                key: torch.empty_like(weight) if saved[key].ndim else weight.new_empty(())
                for key in saved.keys() - {WEIGHT_KEY, "step"}
            }
            fill([weight, *averages.values()], [saved[key] for key in (WEIGHT_KEY, *averages)])
            self.forget([weight])
            if averages:
                step = saved["step"].to(weight.device if is_fused else "cpu", copy=True)
                self._inner.state[weight] = {"step": step, **averages}
        self._scaler.load_state_dict(state["scaler"])

    @property
    def _weights(self) -> list[Tensor]:
        weights = (one for group in self._inner.param_groups for one in group["params"])
        return [weight for weight in weights if weight is not self._alarm]

    def set_lr(self, lr: float) -> None:
        for group in self._inner.param_groups:
            group["lr"] = lr

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Drop the momentum of parameters that were drawn anew."""
        for parameter in parameters:
            self._inner.state.pop(parameter, None)
