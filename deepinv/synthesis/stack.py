"""The groups of images that a rank optimises together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepinv.distributed.group import Group
from deepinv.execution.precision import to_device


@dataclass(frozen=True)
class Stack:
    """Consecutive groups that go through the model in one pass.

    A *group* is the images that share one statistics loss. Groups and images are numbered over the
    whole job. Either a rank has whole groups, or all ``ranks`` split one group among them.

    Attributes:
        groups: The groups' numbers.
        spans: For each group, the numbers of its images.
        ranks: The ranks that split the group. For whole groups, this process alone.
    """

    groups: range
    spans: Sequence[range]
    ranks: Group

    @property
    def total(self) -> int:
        """The number of images, over all ``ranks``."""
        return self.spans[-1].stop - self.spans[0].start

    @property
    def shard(self) -> slice:
        """This rank's images, counted from the stack's first."""
        return self.ranks.shard(self.total)

    @property
    def images(self) -> slice:
        """The numbers of this rank's images."""
        first = self.spans[0].start
        return slice(first + self.shard.start, first + self.shard.stop)

    @cached_property
    def local_sizes(self) -> list[int]:
        """How many images of each group this rank has."""
        return [self.ranks.shard_sizes(len(span))[self.ranks.rank] for span in self.spans]

    def group_of_each_image(self, device: torch.device) -> Tensor:
        """For each of this rank's images, the position of its group in the stack."""
        return to_device(torch.repeat_interleave(torch.tensor(self.local_sizes)), device)

    def group_sizes(self, like: Tensor) -> Tensor:
        """The size of each whole group, with the device and the dtype of ``like``."""
        return to_device(torch.tensor(list(map(len, self.spans))), like.device, like.dtype)
