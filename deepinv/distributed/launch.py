"""Join the job that torchrun started, and fail together."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.distributed.collectives import all_gather_objects, broadcast_object
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.machine import claim_cores, claim_device
from deepinv.errors import UserError
from deepinv.torch_internals import group_timeout, settle_ddp_buckets

PATIENCE = timedelta(minutes=30)
_POLL = 0.02


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """A part of ``store`` that no earlier start has used. Every rank must call this.

    torchrun's store outlives a restart, with the addresses of the dead ranks in it, and its
    restart count can differ between machines. So rank 0 answers each rank's random greeting.
    """
    token, deadline = secrets.token_hex(8), time.monotonic() + PATIENCE.total_seconds()
    if rank:
        store.set(f"deepinv/greeting/{rank}", token)
        token = store.get(f"deepinv/answer/{token}").decode()
    own = dist.PrefixStore(f"deepinv/{token}", store)
    own.add("present", 1)
    while not rank and own.add("present", 0) < size:
        if time.monotonic() > deadline:
            raise UserError(f"only {own.add('present', 0)} of {size} ranks started in {PATIENCE}")
        for key in (f"deepinv/greeting/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"deepinv/answer/{store.get(key).decode()}", token)
        time.sleep(_POLL)
    return own


class AbortStore:
    """The store on which a failing rank tells the others to exit."""

    def __init__(self, store: Any, size: int) -> None:
        self._store, self._size, self._roll_calls = store, size, 0

    def barrier(self, seconds: float) -> bool:
        """Whether every rank makes this call within ``seconds``, and none has given up."""
        self._roll_calls += 1
        key, deadline = f"roll/{self._roll_calls}", time.monotonic() + seconds
        with suppress(RuntimeError):
            count = self._store.add(key, 1)
            while count < self._size and time.monotonic() < deadline:
                time.sleep(_POLL)
                count = self._store.add(key, 0)
            return count >= self._size and not self._store.check(["end"])
        return False

    def post(self, note: str) -> str:
        """Say why the job ends. The first note stands, and is returned."""
        with suppress(RuntimeError):
            return self._store.compare_set("end", "", note).decode()
        return note

    @contextmanager
    def watched(self, end: Callable[[str | None], None]) -> Iterator[None]:
        """On a thread, call ``end`` with any rank's note, or with None if the launcher is gone."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.5):
                try:
                    if self._store.check(["end"]):
                        end(self._store.get("end").decode())
                except RuntimeError:
                    if not done.wait(0.5):  # or its host has only been quicker to finish
                        end(None)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


_host_group: ContextVar[Group | None] = ContextVar("host_group")
Value = TypeVar("Value")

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

    def on_first_rank(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does ``work`` while the others wait, and all get its result or its error."""
        with self.sync_errors():
            value = work() if self.is_main else None
        return broadcast_object(value, self.host_group)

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
