"""Compare the distributed paths with one process, in float64, on this machine's devices.

    torchrun --nproc_per_node=8 scripts/selfcheck.py

Shards are uneven, and with three ranks or more the last is empty. A single rank runs its
collectives too. Exits with 1 on a mismatch.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

import deepinv
from deepinv.distributed.collectives import gather
from deepinv.distributed.group import ALWAYS_COMMUNICATE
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


CHECKS: dict[str, Check] = {
    "statistics, kl": partial(statistics, "kl"),
    "statistics, l2": partial(statistics, "l2"),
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
