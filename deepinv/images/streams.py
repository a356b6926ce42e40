"""Images that pass by once, in batches. The next batch is decoded while the model takes this."""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError
from deepinv.execution.context import Context
from deepinv.execution.state import State
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import ImageFolder
from deepinv.images.unreadable import UnreadableFiles

_Item = TypeVar("_Item")


class Decoded(NamedTuple):
    """The bytes, labels and names of the images that could be read, and why others could not."""

    pixels: Tensor
    labels: Tensor
    names: list[str]
    failures: dict[str, str]


class Batch(NamedTuple):
    """This rank's images in [0, 1], on its device. All ranks together have ``total``."""

    images: Tensor
    labels: Tensor
    names: list[str]
    total: int


def read_readable(data: Images, indices: Sequence[int], names: Sequence[str]) -> Decoded:
    """As ``data.read``, without the files that fail. ``names`` has one for each index."""
    try:
        return Decoded(data.read(indices), data.labels[list(indices)], list(names), {})
    except UserError:
        return _read_one_by_one(data, indices, names)


def _read_one_by_one(data: Images, indices: Sequence[int], names: Sequence[str]) -> Decoded:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        attempts = [threads.submit(data.read, [index]) for index in indices]
    pixels, kept_indices, kept_names, failures = [data.read([])], [], [], {}
    for index, name, attempt in zip(indices, names, attempts, strict=True):
        try:
            pixels.append(attempt.result())
        except UserError as error:
            failures[name] = str(error)
        else:
            kept_indices.append(index)
            kept_names.append(name)
    return Decoded(torch.cat(pixels), data.labels[kept_indices], kept_names, failures)


def ahead(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """``items``, each of which is made on a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class ImageStream:
    """Batches for all ranks, which must iterate together.

    Attributes:
        images: How many all ranks have read, with the latest batch.
        steps: The number of batches, if it is known beforehand.
    """

    steps: int | None = None

    def __init__(self, batch_size: int, unreadable: UnreadableFiles, context: Context) -> None:
        self.images, self.unreadable = 0, unreadable
        self._batch_size, self._context = batch_size, context

    def batches(self, done: int = 0) -> Generator[Batch, None, None]:
        """Those after the first ``done``. Its state is always that after the latest batch."""
        raise NotImplementedError

    def _gathered(self, local: Decoded) -> tuple[Batch, dict[str, str]]:
        """The batch, which now counts as read, and the failures of all ranks."""
        context = self._context
        ranks = all_gather_objects((len(local.names), local.failures), context.world.host_group)
        total = sum(count for count, _ in ranks)
        failures = {name: cause for _, causes in ranks for name, cause in causes.items()}
        self.images += total
        images = context.precision.from_uint8(local.pixels)
        return Batch(images, local.labels.to(context.world.device), local.names, total), failures

    def _skip(self, failures: dict[str, str]) -> None:
        self.unreadable.add(failures)
        self.unreadable.check_so_far(self.images)

    def state_dict(self) -> State:
        return {"images": self.images, "unreadable": self.unreadable.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.images = state["images"]
        self.unreadable.load_state_dict(state["unreadable"])


def _name_of(data: Images, index: int, folder: Path) -> str:
    """A file's path inside ``folder``, or the number of an image that has no file of its own."""
    if isinstance(data, Subset):
        return _name_of(data.whole, data.indices[index], folder)
    if isinstance(data, ImageFolder):
        return data.paths[index].relative_to(folder).as_posix()
    return str(index)


def evenly_spaced(data: Images, count: int) -> Decoded:
    """Up to ``count`` images from all over ``data``."""
    length = len(data.labels)
    indices = range(0, length, math.ceil(length / count))
    return read_readable(data, indices, [str(index) for index in indices])


class FolderStream(ImageStream):
    """``data``, which is in ``folder``, in its order. The ranks split each batch."""

    def __init__(
        self,
        data: Images,
        folder: Path,
        batch_size: int,
        unreadable: UnreadableFiles,
        context: Context,
    ) -> None:
        super().__init__(batch_size, unreadable, context)
        self.data, self._folder = data, folder
        self.steps = math.ceil(len(data.labels) / batch_size)

    def _decode(self, start: int) -> Decoded:
        span = range(len(self.data.labels))[start : start + self._batch_size]
        indices = span[self._context.group.shard(len(span))]
        names = [_name_of(self.data, index, self._folder) for index in indices]
        return read_readable(self.data, indices, names)

    def batches(self, done: int = 0) -> Generator[Batch, None, None]:
        length = len(self.data.labels)
        first = min(done * self._batch_size, length)
        self.images = first - len(self.unreadable)
        for local in ahead(map(self._decode, range(first, length, self._batch_size))):
            batch, failures = self._gathered(local)
            self._skip(failures)
            yield batch
        self.unreadable.check_in_the_end(self.images)
