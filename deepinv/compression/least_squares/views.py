"""The images that layers are fitted on: always the same, and on any number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from deepinv.distributed.group import Group


@dataclass(frozen=True)
class Views:
    """Batches of augmented images, shared among the ranks.

    ``make`` gives the images for a slice of an endless series. The ranks take turns at it.
    """

    make: Callable[[slice], Tensor]
    batch_size: int
    group: Group

    def starts(self, count: int) -> range:
        """Where this rank's batches begin, of the whole ones that cover ``count`` images."""
        return range(self.group.rank * self.batch_size, count, self.group.size * self.batch_size)

    def at(self, start: int) -> Tensor:
        return self.make(slice(start, start + self.batch_size))

    def __call__(self, count: int) -> Iterator[Tensor]:
        return map(self.at, self.starts(count))
