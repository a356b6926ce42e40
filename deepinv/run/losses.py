"""Find the first step whose loss was not finite, without waiting for the device at each step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import JobError

_MOST_UNCHECKED = 100


def not_finite(names: list[str], step: int, control: str = "") -> JobError:
    where = f" of the {control} control" if control else ""
    return JobError(
        f"{', '.join(names)} not finite at step {step}{where}. Lower the learning rates, or use a "
        "wider precision, in a new output_dir"
    )


class LossWatch:
    """Every rank makes the same calls."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._steps: list[tuple[int, str, list[str], Tensor]] = []

    def add(self, step: int, terms: Mapping[str, Tensor], control: str = "") -> None:
        values = torch.stack([term.detach().double() for term in terms.values()])
        self._steps.append((step, control, list(terms), values))
        if len(self._steps) >= _MOST_UNCHECKED:
            self.check()

    def check(self) -> None:
        steps, self._steps = self._steps, []
        if not steps:
            return
        flags = iter(torch.cat([values for *_, values in steps]).isfinite().tolist())
        own = [(i, name) for i, one in enumerate(steps) for name in one[2] if not next(flags)]
        if broken := set().union(*gather_objects(own, self._group)):
            first = min(broken)[0]
            names = sorted(f"loss/{name}" for index, name in broken if index == first)
            raise not_finite(names, *steps[first][:2])
