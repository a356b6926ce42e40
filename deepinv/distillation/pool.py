"""The replay pool, of which every rank holds the same copy."""

import torch
from torch import Tensor

from deepinv.runtime.draws import Draws
from deepinv.runtime.precision import sent


class ReplayPool:
    """The latest ``capacity`` images."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._images: Tensor | None = None
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, images: Tensor) -> None:
        images = images[-self._capacity :]
        if self._images is None:
            self._images = images.new_empty(self._capacity, *images.shape[1:])
        slots = torch.arange(self._added, self._added + len(images)) % self._capacity
        self._images[slots] = images
        self._added += len(images)

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        if self._images is None:
            raise RuntimeError("the pool is empty")
        return self._images.index_select(
            0, sent(draws.integers(shard, len(self)), self._images.device)
        )
