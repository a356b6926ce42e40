"""Groups that a checkpoint caught between two steps, to be resumed on any number of ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.execution.state import State
from deepinv.synthesis.stack import Stack
from deepinv.torch_internals import pytree


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


class UnfinishedGroup(NamedTuple):
    """A group after some ``steps``, with what ``ImageSource.image_state`` gave for its images."""

    number: int
    steps: int
    image_state: State


def _rows(image_state: State, rows: slice) -> State:
    return pytree.tree_map(lambda x: x[rows] if _has_rows(x) else x, image_state)


def _concatenated(groups: Iterable[UnfinishedGroup]) -> State:
    def joined(*values: Any) -> Any:
        return torch.cat(values) if _has_rows(values[0]) else values[0]

    return pytree.tree_map(joined, *(group.image_state for group in groups))


def split_stack(stack: Stack, steps: int, image_state: State) -> list[UnfinishedGroup]:
    """This rank's images of each group in ``stack``, from the state of all of them."""
    bounds = pairwise([0, *accumulate(stack.local_sizes)])
    return [
        UnfinishedGroup(number, steps, _rows(image_state, slice(start, stop)))
        for number, (start, stop) in zip(stack.groups, bounds, strict=True)
    ]


def stacked_state(groups: Mapping[int, UnfinishedGroup], stack: Stack) -> State:
    """The state of this rank's images of ``stack``, from whole ``groups`` by number."""
    return _rows(_concatenated(groups[number] for number in stack.groups), stack.shard)


def join_groups(saved_by_rank: list[list[State]]) -> dict[int, UnfinishedGroup]:
    """The whole groups by number, from the groups or the shards that each rank saved."""
    shards = defaultdict(list)
    for saved in saved_by_rank:
        for fields in saved:
            shards[fields["number"]].append(UnfinishedGroup(**fields))
    return {
        number: UnfinishedGroup(number, parts[0].steps, _concatenated(parts))
        for number, parts in shards.items()
    }
