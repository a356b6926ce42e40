"""Two processes that see the pretend GPUs, and can meet as the ranks that torchrun starts."""

import os
from unittest import mock

import torch
import torch._dynamo  # it lists PyTorch's functions as it loads, and must see the real ones
import torch.distributed as dist

from tests.pretend_gpu.runtime import pretend_gpus
from tests.ranks import Ranks

_launcher = {}


def _prepare(rank, path):
    store = dist.FileStore(str(path), 2)
    dist.rendezvous = lambda *_, **__: iter([(store, rank, 2)])
    _launcher.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")


def _run(function, args, ranks):
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, _launcher if ranks > 1 else {}), pretend_gpus() as gpus:
        function(gpus, *args)


class Workers(Ranks):
    def __init__(self, folders):
        super().__init__(folders, 2, _prepare)

    def on_gpus(self, function, *args, ranks=1):
        """Call the module-level ``function(gpus, *args)`` on each rank."""
        self.run(_run, function, args, ranks, size=ranks)
