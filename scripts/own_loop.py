"""Both of deepinv's terms in a plain DDP loop, with autocast and gradient accumulation.

    torchrun --nproc_per_node=2 scripts/own_loop.py

The statistics term keeps a model's features near its running statistics while it trains, and the
jvp term smooths it. The data are seeded noise: put your own in ``micro_batch``.
"""

import argparse
import json
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import deepinv

BATCH, ACCUMULATE = 13, 2  # the global micro-batch need not divide by the ranks


def micro_batch(index: int) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's images, labels and tangents. They do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(index)
    images, tangents = torch.randn(2, BATCH, 3, 8, 8, generator=generator)
    labels = (images[:, 0].mean((1, 2)) > 0).long()
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    return images[mine], labels[mine], tangents[mine]


def train(device: torch.device, steps: int, fp64: bool) -> None:
    dtype = torch.float64 if fp64 else torch.float32
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)),
    )
    network(torch.randn(32, 3, 8, 8))  # stands in for loading trained weights
    model = DistributedDataParallel(deepinv.convert_sync_batchnorm(network).to(device, dtype))
    stats = deepinv.FeatureStatistics(model)
    inner = torch.optim.SGD(model.parameters(), lr=0.05)

    for step in range(steps):
        logged = torch.zeros(3, dtype=dtype, device=device)
        for part in range(ACCUMULATE):
            images, labels, tangents = micro_batch(step * ACCUMULATE + part)
            with nullcontext() if part == ACCUMULATE - 1 else model.no_sync():
                with torch.autocast(device.type, torch.bfloat16, enabled=not fp64), stats:
                    logits, penalty = deepinv.jvp_penalty(
                        model, images.to(device, dtype), tangents, return_output=True
                    )
                # DDP averages the ranks, so a local mean would be wrong on uneven shards.
                task = F.cross_entropy(logits.to(dtype), labels.to(device), reduction="sum")
                task = task * dist.get_world_size() / BATCH
                terms = torch.stack([task, 0.1 * stats.loss(), 0.01 * penalty]) / ACCUMULATE
                terms.sum().backward()
            logged += terms.detach()
        inner.step()
        inner.zero_grad()

        dist.all_reduce(logged)  # the global value of each term is its mean over the ranks
        if dist.get_rank() == 0:
            names = ("loss/task", "loss/statistics", "loss/jvp")
            values = dict(zip(names, (logged / dist.get_world_size()).tolist(), strict=True))
            print(
                json.dumps({"step": step + 1, "loss": sum(values.values()), **values}), flush=True
            )
    stats.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--fp64", action="store_true", help="float64 instead of bf16 autocast")
    options = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    train(device, options.steps, options.fp64)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
