"""Join the job that torchrun started, and fail together."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.distributed.abort_store import PATIENCE, AbortStore, fresh_store
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.machine import claim_cores, claim_device
from deepinv.errors import UserError
from deepinv.torch_internals import group_timeout, settle_ddp_buckets

_host_group: ContextVar[Group | None] = ContextVar("host_group")
_BUSY = False  # what a rank that is still at work sends, in place of its outcome


@dataclass(frozen=True)
class World:
    """All ranks of the job, and the device of this one."""

    group: Group
    device: torch.device
    abort_store: AbortStore | None = None
    gloo: Group | None = None

    @classmethod
    def of(cls, process_group: "ProcessGroup | None", sync: bool, device: torch.device) -> "World":
        """Resolve the ``process_group`` and ``sync`` options of a public job."""
        gloo = _host_group.get(None) if sync and process_group is None else None
        group = Group.of(process_group, sync)
        if (
            group.communicates
            and device.type == "cpu"
            and dist.get_backend(process_group) == "nccl"
        ):
            raise UserError(
                "the model is on the CPU, and the ranks are joined by NCCL, which needs a GPU. "
                "Move the model there, or pass a gloo process_group or sync=False"
            )
        return cls(group, device, gloo=gloo)

    @property
    def host_group(self) -> Group:
        """The same ranks, for small messages that should not wait for the GPUs."""
        return self.gloo or self.group

    @property
    def is_main(self) -> bool:
        return self.group.rank == 0

    def data_parallel(self, model: nn.Module) -> nn.Module:
        """``model`` with its gradients averaged over the ranks.

        Buffers are not broadcast at each step: synchronized BatchNorm keeps them equal.
        """
        if not self.group.communicates:
            return model
        parallel = DistributedDataParallel(model, process_group=self.group.handle)
        parallel.broadcast_buffers = False  # as an argument, it is deprecated from torch 2.13
        if self.device.type == "cpu":
            # DDP reorders its buckets after one step, and with them the rounding of their sums.
            # Settled now, a resumed job rounds as an unbroken one does.
            settle_ddp_buckets(parallel)
        return parallel

    def barrier(self) -> None:
        """Return once every rank has come."""
        all_gather_objects(None, self.host_group)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for every rank's block, however long, and raise on all any ``UserError`` in one.

        The block must not communicate. While it runs, a thread answers the waiting ranks well
        within the group's timeout, which so goes on catching a rank that is lost.
        """
        message = None
        with self._saying_busy() if self.group.size > 1 else nullcontext():
            try:
                yield
            except UserError as error:
                message = str(error)
        while _BUSY in (outcomes := all_gather_objects(message, self.host_group)):
            pass
        for failure in outcomes:
            if failure is not None:
                raise UserError(failure)

    @contextmanager
    def _saying_busy(self) -> Iterator[None]:
        group, done = self.host_group, threading.Event()
        seconds = min(60, group_timeout(group.handle or dist.group.WORLD).total_seconds() / 4)

        def answer() -> None:
            with suppress(RuntimeError):  # the main thread's own collective will report it
                while not done.wait(seconds):
                    with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                        all_gather_objects(_BUSY, group)

        (thread := threading.Thread(target=answer, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
        thread.join()


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is what a collective raises when another rank is gone."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    )


@contextmanager
def join() -> Iterator[World]:
    """Use NCCL and one GPU per rank where there are GPUs, and gloo on the CPU otherwise."""
    device = claim_device()
    claim_cores()
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield World(Group.of(), device)
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    store, backend = fresh_store(store, rank, size), "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE, world_size=size, rank=rank, store=store)
    try:
        gloo: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if backend == "nccl" else None
        _host_group.set(Group.of(gloo))
        yield World(Group.of(), device, AbortStore(store, size), Group.of(gloo))
    finally:
        _host_group.set(None)
        dist.destroy_process_group()
