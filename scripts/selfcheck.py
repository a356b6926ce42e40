"""Compare the distributed paths with one process, in float64, on this machine's devices.

    torchrun --nproc_per_node=8 scripts/selfcheck.py

Shards are uneven, and with three ranks or more the last is empty. A single rank runs its
collectives too. Exits with 1 on a mismatch.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import deepinv
from deepinv.distributed.collectives import gather
from deepinv.distributed.group import ALWAYS_COMMUNICATE, Group
from deepinv.distributed.launch import World, join
from deepinv.errors import UserError

TOLERANCE = 1e-9

# Each maps (model, images, tangents, sync) to one loss, as a mean over the ranks, and some rows.
Check = Callable[[nn.Module, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def network(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Tanh()),
        *(nn.Conv2d(6, 6, 3), nn.BatchNorm2d(6), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(24, 4), nn.LogSoftmax(1)),
    )
    model(torch.randn(8, 3, 6, 6))
    return model.to(device, torch.float64)


def statistics(
    kind: str, model: nn.Module, x: Tensor, _: Tensor, sync: bool
) -> tuple[Tensor, Tensor]:
    with deepinv.FeatureStatistics(model, divergence=kind, sync=sync) as stats:
        output = model(x)
    return stats.loss() + 0 * output.sum(), output


def penalty(model: nn.Module, x: Tensor, v: Tensor, sync: bool) -> tuple[Tensor, Tensor]:
    output, loss = deepinv.jvp_penalty(model, x, v, return_output=True, sync=sync)
    return loss, output


def parameter_jvp(model: nn.Module, x: Tensor, _: Tensor, sync: bool) -> tuple[Tensor, Tensor]:
    direction = [weight.detach().cos() for weight in model.parameters()]
    slope = deepinv.jvp(model, x, direction, sync=sync)[1]
    return deepinv.jvp_penalty(model, x, direction, sync=sync), slope


def aimed(model: nn.Module, like: Tensor, sync: bool, **options: Any) -> deepinv.FeatureStatistics:
    """At the convolutions' outputs, with class targets from data that the ranks share unevenly."""
    data = torch.randn(12, 3, 6, 6, generator=torch.Generator().manual_seed(2)).to(like)
    group = Group.of(sync=sync)
    loader = list(zip(data.split(7), (torch.arange(12) % 2).split(7), strict=True))
    own = loader[group.shard(len(loader))]
    targets = deepinv.record_statistics(
        model, own, layers="[03]", at="output", by_class=True, sync=sync
    )
    return deepinv.FeatureStatistics(model, targets=targets, sync=sync, **options)


def labels_of(x: Tensor) -> Tensor:
    return (x[:, 0, 0, 0] > 0).long()


def by_class(model: nn.Module, x: Tensor, v: Tensor, sync: bool) -> tuple[Tensor, Tensor]:
    stats = aimed(model, x, sync, carry=0.9)
    with torch.no_grad(), stats.remembering(labels_of(v)):
        model(v)
    with stats:
        output = model(x)
    return stats.loss(labels_of(x)) + 0 * output.sum(), stats.sample_moments()["3"].var


def micro_batches(model: nn.Module, x: Tensor, _: Tensor, sync: bool) -> tuple[Tensor, Tensor]:
    """One process takes the whole batch at once. Each rank takes two parts, which may be empty."""
    stats = aimed(model.eval(), x, sync)
    if not sync and type(model) is nn.Sequential:
        with stats:
            output = model(x)
        return stats.loss(labels_of(x)) + 0 * output.sum(), output
    parts = x.tensor_split(2)
    outputs, losses = zip(
        *stats.micro_batches(model, parts, list(map(labels_of, parts))), strict=True
    )
    return sum(losses) + 0 * torch.cat(outputs).sum(), torch.cat(outputs)


def drift(model: nn.Module, x: Tensor, v: Tensor, sync: bool) -> tuple[Tensor, Tensor]:
    monitor = deepinv.DriftMonitor(model, [x + i * v for i in range(4)], 2, 0.1, sync=sync)
    figures = [one.score / one.threshold for one in monitor.update(v)]
    return x.new_tensor(figures).sum().requires_grad_(), x


class Recurrent(nn.Module):
    """Two inputs, and two blocks that can be sharded."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.body, self.lstm = network(device), nn.LSTM(2, 3, batch_first=True)
        self.to(device, torch.float64)

    def forward(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.lstm(self.body(x * gain).unflatten(1, (2, 2)))[0]


def sharded_error(world: World, x: Tensor, v: Tensor, mine: slice) -> Tensor:
    whole, model = (deepinv.convert_sync_batchnorm(Recurrent(world.device)) for _ in range(2))
    mesh = init_device_mesh(world.device.type, (world.group.size,))
    for block in (model.body, model.lstm, model):
        fully_shard(block, mesh=mesh)
    deepinv.jvp_penalty(whole, (x, v), (v, x), sync=False).backward()
    deepinv.jvp_penalty(model, (x[mine], v[mine]), (v[mine], x[mine])).backward()
    actual: list[Any] = [weight.grad for weight in model.parameters()]
    expected: list[Any] = [weight.grad for weight in whole.parameters()]
    return error([one.full_tensor() for one in actual], expected)


CHECKS: dict[str, Check] = {
    "statistics, kl": partial(statistics, "kl"),
    "statistics, l2": partial(statistics, "l2"),
    "statistics by class, recorded and carried": by_class,
    "statistics in micro-batches": micro_batches,
    "drift monitor": drift,
    "jvp penalty": penalty,
    "jvp in parameter space": parameter_jvp,
}


def outcome(check: Check, model: nn.Module, x: Tensor, v: Tensor, sync: bool) -> list[Tensor]:
    """The loss, the rows, every gradient and every buffer."""
    loss, rows = check(model, x, v, sync)
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return [loss.detach(), rows.detach(), *gradients, *model.buffers()]


def error(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    gaps = [
        ((a - b).abs() / (1 + b.abs())).flatten() for a, b in zip(actual, expected, strict=True)
    ]
    return torch.cat(gaps).max()


def comparisons(world: World) -> Iterator[tuple[str, Tensor]]:
    group, device = world.group, world.device
    sizes = [5, *(1 + rank % 3 for rank in range(group.size - 1))]
    if group.size > 2:
        sizes[-1] = 0
    mine = slice(sum(sizes[: group.rank]), sum(sizes[: group.rank + 1]))
    draws = torch.randn(2, sum(sizes), 3, 6, 6, generator=torch.Generator().manual_seed(1))
    x, v = draws.to(device, torch.float64)
    for name, check in CHECKS.items():
        expected = outcome(check, network(device), x, v, False)
        model = world.data_parallel(deepinv.convert_sync_batchnorm(network(device)))
        actual = outcome(check, model, x[mine], v[mine], True)
        actual[0], expected[1] = gather(actual[0], group).mean(), expected[1][mine]
        yield f"{name}, on {group.size} rank(s)", error(actual, expected)
    if group.communicates:
        yield "jvp penalty with two inputs, an LSTM and FSDP2", sharded_error(world, x, v, mine)
    if device.type == "cuda":
        ids = [device.index, (device.index + 1) % torch.cuda.device_count()]
        for name, check in CHECKS.items():
            expected = outcome(check, network(device).eval(), x, v, False)
            actual = outcome(check, nn.DataParallel(network(device).eval(), ids), x, v, False)
            yield f"{name}, under DataParallel", error(actual, expected)


def main() -> int:
    passed = True
    with mock.patch.dict(os.environ, {ALWAYS_COMMUNICATE: "1"}), join() as world:
        if world.is_main:
            backend = torch.distributed.get_backend() if world.group.communicates else None
            print(f"Collectives: {backend or 'none. Start this script with torchrun'}", flush=True)
        for name, gap in comparisons(world):
            worst = float(gather(gap, world.group).max())
            passed &= worst <= TOLERANCE
            if world.is_main:
                print(
                    f"{'ok' if worst <= TOLERANCE else 'FAILED':<7}{worst:.1e}  {name}", flush=True
                )
        if world.is_main:
            verdict = "agree with" if passed else "DIFFER from"
            print(
                f"The distributed paths on {world.device.type} {verdict} one process.", flush=True
            )
        world.barrier()
    return int(not passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as failure:
        sys.exit(f"error: {failure}")
