"""Stop a job whose loss is not finite, without making the host wait for the device at each step."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import UserError

_MOST_UNCHECKED = 100  # steps


def not_finite(names: list[str], step: int, control: str = "") -> UserError:
    where = f" of the {control} control" if control else ""
    return UserError(
        f"{', '.join(names)} not finite at step {step}{where}. Lower the learning rates, or use a "
        "wider precision"
    )


class _Step(NamedTuple):
    number: int
    control: str
    losses: dict[str, Tensor]


class LossCheck:
    """Collects the terms of many steps, and checks them together. All ranks make the same calls."""

    def __init__(self, ranks: Group) -> None:
        self._ranks = ranks
        self._unchecked: list[_Step] = []

    def add(self, step: int, losses: Mapping[str, Tensor], control: str = "") -> None:
        detached = {name: term.detach() for name, term in losses.items()}
        self._unchecked.append(_Step(step, control, detached))
        if len(self._unchecked) >= _MOST_UNCHECKED:
            self.check()

    def check(self) -> None:
        """Stop all ranks at the first step whose loss was not finite, and name its terms."""
        steps, self._unchecked = self._unchecked, []
        if not steps:
            return
        values = [loss for step in steps for loss in step.losses.values()]
        are_finite = iter(torch.stack(values).isfinite().tolist() if values else [])
        local = []  # for each step, the names of its terms that are not finite
        for step in steps:
            local.append({name for name in step.losses if not next(are_finite)})
        by_rank = all_gather_objects(local, self._ranks)
        for step, *names_by_rank in zip(steps, *by_rank, strict=True):
            if names := set[str]().union(*names_by_rank):
                raise not_finite(
                    [f"loss/{name}" for name in sorted(names)], step.number, step.control
                )
