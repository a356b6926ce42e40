"""The replay pool, of which every rank holds the same copy."""

from functools import partial

import torch
from torch import Tensor

from deepinv.errors import oom_hint, setting
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.execution.state import Blob, State


class ReplayPool:
    """The latest ``capacity`` images."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._images = torch.empty(0)
        self._added = 0
        self._batches: list[range] = []  # the numbers of the images that came together

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def _slots(self, numbers: range) -> Tensor:
        return torch.arange(numbers.start, numbers.stop) % self._capacity

    def add(self, images: Tensor) -> None:
        images = images[-self._capacity :].to(self._device)
        if not len(self._images):
            with oom_hint(f"{setting('pool_size')}, or {setting('images')} if it is set"):
                self._images = images.new_empty(self._capacity, *images.shape[1:])
        numbers = range(self._added, self._added + len(images))
        self._images[self._slots(numbers)], self._added = images, numbers.stop
        oldest = self._added - self._capacity
        self._batches = [one for one in (*self._batches, numbers) if one.stop > oldest]

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        if not len(self):
            raise RuntimeError("the pool is empty")
        return self._images.index_select(0, to_device(rng.integers(shard, len(self)), self._device))

    def _read(self, numbers: range) -> Tensor:
        return self._images[self._slots(numbers)]

    def state_dict(self) -> State:
        """Newer images may have taken slots of the oldest batch. Loading gives them those again."""
        blocks = [Blob(f"pool-{one.start}", partial(self._read, one)) for one in self._batches]
        return {"first": self._batches[0].start if blocks else 0, "batches": blocks}

    def load_state_dict(self, state: State) -> None:
        self._added = state["first"]
        for block in state["batches"]:
            self.add(block.read())
