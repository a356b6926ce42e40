"""What every kind of image collection offers, and the walk through one on all ranks."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from deepinv.execution.context import Context


class Images(Protocol):
    """A collection of images with random access."""

    @property
    def labels(self) -> Tensor:
        """The class index of each image, or -1 where it has none."""

    def read(self, indices: Sequence[int]) -> Tensor:
        """Bytes of shape (N, C, H, W)."""


class Subset:
    """The images of a collection at the given indices."""

    def __init__(self, data: Images, indices: list[int]) -> None:
        self.whole, self.indices, self.labels = data, indices, data.labels[indices]

    def read(self, indices: Sequence[int]) -> Tensor:
        return self.whole.read([self.indices[index] for index in indices])


def has_labels(data: Images) -> bool:
    return bool((data.labels >= 0).all())


def fingerprint(data: Images) -> list[Tensor]:
    """The labels and a few of the images, which change when images come or go."""
    count = len(data.labels)
    return [data.labels, data.read(range(0, count, -(-count // 16)))]


def batches(data: Images, batch_size: int, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's images in [0, 1] and their labels, at most ``batch_size`` at a time.

    All ranks get the same number of batches.
    """
    stride = batch_size * context.group.size
    for start in range(0, len(data.labels), stride):
        yield read_batch(data, start, stride, context)


def read_batch(data: Images, start: int, size: int, context: Context) -> tuple[Tensor, Tensor]:
    """This rank's shard of up to ``size`` images. A file that fails on one rank stops all."""
    span = range(len(data.labels))[start : start + size]
    indices = list(span[context.group.shard(len(span))])
    with context.world.sync_errors():
        images = data.read(indices)
    return context.precision.from_uint8(images), data.labels[indices].to(context.world.device)
