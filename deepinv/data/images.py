"""What every kind of image collection offers, and the walk through one on all ranks."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from deepinv.runtime.context import Context


class Images(Protocol):
    @property
    def labels(self) -> Tensor:
        """The class index of each image, or -1 where it has none."""

    def read(self, indices: Sequence[int]) -> Tensor:
        """Bytes of shape (N, C, H, W)."""


class Subset:
    def __init__(self, data: Images, indices: list[int]) -> None:
        self._data, self._indices, self.labels = data, indices, data.labels[indices]

    def read(self, indices: Sequence[int]) -> Tensor:
        return self._data.read([self._indices[index] for index in indices])


def batches(data: Images, batch_size: int, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's images in [0, 1] and their labels, at most ``batch_size`` at a time.

    All ranks get the same number of batches, and a file that fails on one stops all.
    """
    count, stride = len(data.labels), batch_size * context.group.size
    for start in range(0, count, stride):
        span = range(start, min(start + stride, count))
        indices = list(span[context.group.shard(len(span))])
        with context.world.together():
            images = data.read(indices)
        yield context.precision.from_bytes(images), data.labels[indices].to(context.world.device)
