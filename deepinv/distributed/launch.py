"""Join the job that torchrun started, and fail together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.distributed.board import PATIENCE, Board, own_store
from deepinv.distributed.collectives import gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import JobError


@dataclass(frozen=True)
class World:
    """All ranks of the job, and the device of this one."""

    group: Group
    device: torch.device
    board: Board | None = None
    gloo: Group | None = None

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
        if self.group.size == 1:
            return model
        parallel = DistributedDataParallel(model, process_group=self.group.handle)
        parallel.broadcast_buffers = False  # as an argument, it is deprecated from torch 2.13
        if self.device.type == "cpu":
            # DDP reorders its buckets after one step, and with them the rounding of their sums.
            # Settled now, a resumed job rounds as an unbroken one does.
            parallel.reducer._push_all_rebuilt_params()  # type: ignore[attr-defined]
            parallel.reducer._rebuild_buckets()
        return parallel

    def wait(self) -> None:
        """Return once every rank has come."""
        gather_objects(None, self.host_group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on all ranks the ``JobError`` that any raises. The block must not communicate."""
        message = None
        try:
            yield
        except JobError as error:
            message = str(error)
        for failure in gather_objects(message, self.host_group):
            if failure is not None:
                raise JobError(failure)


def is_first_on_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is what a collective raises when another rank is gone."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    )


@contextmanager
def join() -> Iterator[World]:
    """Use NCCL and one GPU per rank where there are GPUs, and gloo on the CPU otherwise."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > gpus:
            raise JobError(
                f"{ranks} ranks were started on a machine with {gpus} GPU(s). Pass "
                f"--nproc_per_node={gpus}, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield World(Group.of(), device)
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    store, backend = own_store(store, rank, size), "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE, world_size=size, rank=rank, store=store)
    try:
        gloo: Any = dist.new_group(backend="gloo") if backend == "nccl" else None
        yield World(Group.of(), device, Board(store, size), Group.of(gloo))
    finally:
        dist.destroy_process_group()
