"""Groups that a checkpoint caught between two steps, to be resumed on any number of ranks."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.execution.state import State
from deepinv.torch_internals import pytree


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


class UnfinishedGroup(NamedTuple):
    """A group after some ``steps``, with what ``ImageSource.image_state`` gave for its images."""

    number: int
    steps: int
    image_state: State

    def rows(self, shard: slice) -> State:
        """The state of the images in ``shard``."""
        return pytree.tree_map(lambda x: x[shard] if _has_rows(x) else x, self.image_state)


def _concatenated(*values: Any) -> Any:
    return torch.cat(values) if _has_rows(values[0]) else values[0]


def join_groups(saved_by_rank: list[list[State]]) -> dict[int, UnfinishedGroup]:
    """The whole groups by number, from the groups or the shards that each rank saved."""
    shards = defaultdict(list)
    for saved in saved_by_rank:
        for fields in saved:
            shards[fields["number"]].append(UnfinishedGroup(**fields))
    groups = {}
    for number, parts in shards.items():
        image_state = pytree.tree_map(_concatenated, *(part.image_state for part in parts))
        groups[number] = UnfinishedGroup(number, parts[0].steps, image_state)
    return groups
