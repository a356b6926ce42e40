"""Join the job that torchrun started, and fail together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.distributed.collectives import gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import JobError


@dataclass(frozen=True)
class World:
    """All ranks of the job, and the device of this one."""

    group: Group
    device: torch.device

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
        return parallel

    def wait(self) -> None:
        """Return once every rank has come."""
        gather_objects(None, self.group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on all ranks the ``JobError`` that any raises. The block must not communicate."""
        message = None
        try:
            yield
        except JobError as error:
            message = str(error)
        for failure in gather_objects(message, self.group):
            if failure is not None:
                raise JobError(failure)


def is_first_on_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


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
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized()
    if launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(Group.of(), device)
    finally:
        if launched:
            dist.destroy_process_group()
