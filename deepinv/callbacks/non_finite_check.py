"""Find the first step whose loss was not finite, without waiting for the device at each step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deepinv.callbacks.base import Callback, Job
from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError

_MOST_UNCHECKED = 100


def not_finite(names: list[str], step: int, control: str = "") -> UserError:
    where = f" of the {control} control" if control else ""
    return UserError(
        f"{', '.join(names)} not finite at step {step}{where}. Lower the learning rates, or use a "
        "wider precision"
    )


class NonFiniteCheck(Callback):
    """Stops all ranks, naming the term and the step. It reads the losses in bunches."""

    def on_setup(self, job: Job) -> None:
        self._group = job.context.world.host_group
        self._steps: list[tuple[int, str, list[str], Tensor]] = []

    def on_losses(self, step: int, losses: Mapping[str, Tensor], control: str = "") -> None:
        values = torch.stack([term.detach().double() for term in losses.values()])
        self._steps.append((step, control, list(losses), values))
        if len(self._steps) >= _MOST_UNCHECKED:
            self.on_sync()

    def on_sync(self) -> None:
        steps, self._steps = self._steps, []
        if not steps:
            return
        flags = iter(torch.cat([values for *_, values in steps]).isfinite().tolist())
        own = [(i, name) for i, one in enumerate(steps) for name in one[2] if not next(flags)]
        if broken := set().union(*all_gather_objects(own, self._group)):
            first = min(broken)[0]
            names = sorted(f"loss/{name}" for index, name in broken if index == first)
            raise not_finite(names, *steps[first][:2])
