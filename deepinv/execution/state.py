"""What a part of a job hands to a checkpoint: dicts and lists of tensors and JSON values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from deepinv.distributed.group import Group

State = dict[str, Any]
Value = TypeVar("Value")


class Stateful(Protocol):
    """A part of a job that a checkpoint saves and restores."""

    def state_dict(self) -> State:
        """The same on every rank, apart from what is marked as ``PerRank``."""

    def load_state_dict(self, state: State) -> None: ...


class DictState(dict[str, Value]):
    """A dict that is its own state."""

    def state_dict(self) -> State:
        return dict(self)

    def load_state_dict(self, state: State) -> None:
        self.update(state)


@dataclass(frozen=True)
class PerRank:
    """A value that differs between ranks. It comes back as a list, in the order of the ranks."""

    value: Any


@dataclass(frozen=True)
class Blob:
    """A large tensor that is written once, however many checkpoints hold it.

    Of a block that came back, every rank must call ``read``.
    """

    name: str
    read: Callable[[], Tensor]


@torch.no_grad()
def fill(tensors: Iterable[Tensor], saved: Sequence[Tensor]) -> None:
    """Copy in place, which keeps each tensor's device and layout."""
    for tensor, value in zip(tensors, saved, strict=True):
        if tensor.shape != value.shape:
            raise ValueError(f"it has a tensor of {tuple(value.shape)} for {tuple(tensor.shape)}")
        tensor.copy_(value)


def rank_metrics(ranks: Sequence[dict[str, Any]], group: Group) -> dict[str, Any]:
    """This rank's saved figures. On another world size, each one's mean over the ranks."""
    if len(ranks) == group.size:
        return ranks[group.rank]
    shared = [name for name in ranks[0] if not name.startswith("replica/")]
    return {name: fmean(float(rank[name]) for rank in ranks if name in rank) for name in shared}
