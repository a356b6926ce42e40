"""The ranks that work together, and how a batch is split among them."""

import os
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.torch_internals import BatchNormBase, running_ddp

ProcessGroup: TypeAlias = "dist.ProcessGroup"
# With this variable set, even a single rank runs its collectives, so that a check can try them.
ALWAYS_COMMUNICATE = "DEEPINV_ALWAYS_COMMUNICATE"


def _own_group(models: tuple[object, ...]) -> "ProcessGroup | None":
    """That of the DDP wrapper in or around ``models``, or else the widest of their BatchNorms'."""
    parts: list[Any] = [x for one in models if isinstance(one, nn.Module) for x in one.modules()]
    wrappers = [x for x in (*parts, running_ddp()) if isinstance(x, DistributedDataParallel)]
    layers = [x for x in parts if isinstance(x, BatchNormBase) and getattr(x, "sync", True)]
    holders: list[Any] = wrappers[:1] or [x for x in layers if hasattr(x, "process_group")]
    groups = [x.process_group for x in holders]
    return max(groups, key=dist.get_world_size, default=None)


@dataclass(frozen=True)
class Group:
    """A set of ranks. One process is a group of size one, whose collectives send nothing."""

    rank: int = 0
    size: int = 1
    handle: "ProcessGroup | None" = None
    is_forced: bool = False

    @classmethod
    def of(
        cls, process_group: "ProcessGroup | None" = None, sync: bool = True, *models: object
    ) -> "Group":
        """Resolve the options of a public function. ``models`` may have a group of their own."""
        if not (sync and dist.is_available() and dist.is_initialized()):
            return cls()
        if process_group is None and models:
            process_group = _own_group(models)
        rank = dist.get_rank(process_group)
        if rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the given process_group")
        is_forced = bool(os.environ.get(ALWAYS_COMMUNICATE))
        return cls(rank, dist.get_world_size(process_group), process_group, is_forced)

    @property
    def communicates(self) -> bool:
        return self.size > 1 or self.is_forced

    @property
    def options(self) -> dict[str, Any]:
        """This group as the ``process_group`` and ``sync`` options of a public function."""
        return {"process_group": self.handle, "sync": self.communicates}

    def shard_sizes(self, total: int) -> list[int]:
        """Every rank's share of ``total`` samples. They differ by at most one, and may be 0."""
        base, extra = divmod(total, self.size)
        return [base + (rank < extra) for rank in range(self.size)]

    def shard(self, total: int) -> slice:
        """This rank's consecutive part of ``range(total)``."""
        sizes = self.shard_sizes(total)
        start = sum(sizes[: self.rank])
        return slice(start, start + sizes[self.rank])

    def share(self, total: int) -> float:
        """The factor that turns a local sum into this rank's share of a mean over ``total``."""
        return self.size / max(total, 1)


def even_spans(count: int, parts: int) -> list[range]:
    """``range(count)`` in at most ``parts`` pieces, none empty, that differ by at most one."""
    parts = min(parts, count)
    return [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def even_batches(count: int, batch_size: int) -> list[range]:
    """The fewest batches that hold ``count`` samples. None is left with a few stragglers."""
    return even_spans(count, -(-count // batch_size))
