"""What measuring adds to a step, and how memory grows with the length of a recording.

    python benchmarks/feature_statistics.py [--batch 10] [--rounds 7] model=...
    python benchmarks/feature_statistics.py --host

Steps take turns and are timed in CPU seconds, which other work on the machine disturbs least.
"""

import argparse
import statistics
import time
import timeit
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from steps import prepare
from timing import peak_memory
from torch import Tensor, nn

import deepinv
from deepinv.models import fashion

STEPS = ("floor", "`FeatureStatistics`", "`FeatureStatistics`, 10 classes")


def peaks(batches: int) -> None:
    model, labels = fashion.build("teacher").eval(), torch.arange(8)
    x = torch.rand(8, *model.input_size)
    targets = deepinv.record_statistics(model, [x])

    def stream(count: int) -> None:
        with deepinv.FeatureStatistics(model, targets=targets) as stats, torch.no_grad():
            for _ in range(count):
                model(x)
        stats.close()

    def loader(count: int) -> None:
        deepinv.record_statistics(model, ((x, labels) for _ in range(count)), by_class=True)

    for name, record in (("one `with` block", stream), ("`record_statistics`", loader)):
        record(batches // 4)  # warms up
        for count in (batches, 10 * batches):
            peak = peak_memory(partial(record, count), x.device) / 1e6
            print(f"{name}, {count:,} batches: {peak:.1f} MB above the level before", flush=True)


def ratios(overrides: list[str], batch: int, rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in STEPS}
    with ExitStack() as stack:
        steps = {name: prepare(name, "fp32", overrides, batch, stack) for name in STEPS}
        for _ in range(rounds + 1):
            for name, step in steps.items():
                started = time.process_time()
                step()
                times[name].append(time.process_time() - started)
    for name, (_, *own) in times.items():
        found = sorted(a / b for a, b in zip(own, times["floor"][1:], strict=True))
        print(
            f"{name}: {statistics.median(own):.2f} s, {statistics.median(found):.2f} times the "
            f"floor (from {found[0]:.2f} to {found[-1]:.2f})"
        )


def host() -> None:
    """A ResNet-50 that is 4 channels wide, on tiny images, leaves only the host's work to time."""
    import timm

    model: Any = timm.create_model("resnet50", channels=(1, 2, 4, 8))
    model.conv1, model.bn1 = nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4)
    first = model.layer1[0]
    first.conv1, first.downsample[0] = nn.Conv2d(4, 1, 1), nn.Conv2d(4, 4, 1)
    model(torch.rand(8, 3, 16, 16))
    model.eval().requires_grad_(False)
    whole, by_sample = (deepinv.FeatureStatistics(model, per_sample=flag) for flag in (False, True))

    def floor(x: Tensor) -> None:
        model(x).sum().backward()

    def one_loss(x: Tensor) -> None:
        with whole:
            output = model(x)
        (output.sum() + whole.loss()).backward()

    def groups(x: Tensor) -> None:
        with by_sample:
            output = model(x)
        (output.sum() + by_sample.group_losses([32] * (len(x) // 32)).sum()).backward()

    for step, count in ((floor, 32), (one_loss, 32), (groups, 32), (floor, 320), (groups, 320)):
        x = torch.rand(count, 3, 8, 8, requires_grad=True)
        seconds = min(timeit.repeat(partial(step, x), timer=time.process_time, number=1, repeat=30))
        print(f"{step.__name__}, {count} images: {1000 * seconds:.1f} ms", flush=True)
        whole.close()
        by_sample.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batches", type=int, default=400, help="in the shorter recording")
    parser.add_argument("--host", action="store_true", help="time only the host's fixed cost")
    options, overrides = parser.parse_known_args()
    if options.host:
        host()
        return
    peaks(options.batches)
    if options.rounds:
        ratios(overrides, options.batch, options.rounds)


if __name__ == "__main__":
    main()
