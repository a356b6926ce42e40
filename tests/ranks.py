"""Real processes in one gloo group, shared by all tests."""

import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from tests.exporter import reuse_the_table

SIZE = 3
# One process imports these, and the ranks are forked from it.
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.export",
    "onnxscript",
    "matplotlib.figure",
    "wandb",
    "pytest",
]
subgroups = {}


def _join_gloo(rank, store):
    dist.init_process_group(
        "gloo", f"file://{store}", timeout=timedelta(seconds=120), world_size=SIZE, rank=rank
    )
    subgroups.update({2: dist.new_group([0, 1]), 3: None})


def _serve(rank, store, connection, join):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    reuse_the_table()
    join(rank, store)
    while True:
        function, args = connection.recv()
        try:
            function(*args)
            connection.send(None)
        except BaseException:
            connection.send(f"on rank {rank}:\n{traceback.format_exc()}")


class Ranks:
    """Runs a module-level function on every rank. A failure restarts the group."""

    def __init__(self, folders, size=SIZE, join=_join_gloo):
        self.size, self.join = size, join
        self.folders, self.processes, self.connections = folders, [], []

    def _start(self):
        context, store = mp.get_context("forkserver"), self.folders.mktemp("group") / "store"
        context.set_forkserver_preload(SLOW_IMPORTS)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = rank, store, theirs, self.join
            self.processes.append(context.Process(target=_serve, args=args))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def run(self, function, *args, size=SIZE):
        if not self.processes:
            self._start()
        waiting = self.connections[:size]
        for connection in waiting:
            connection.send((function, args))
        try:
            while waiting:
                ready = wait(waiting, timeout=240)
                assert ready, "the ranks hang"
                for connection in ready:
                    waiting.remove(connection)
                    if failure := connection.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []


def mine(batch, sizes):
    """This rank's shard."""
    return batch.split(list(sizes))[dist.get_rank()]


def average(tensor, group=None):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor, group=group)
    return tensor / dist.get_world_size(group)


class Collectives(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts every collective that reaches the dispatcher."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))
