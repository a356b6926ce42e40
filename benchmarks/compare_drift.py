"""``DriftMonitor`` beside Alibi Detect's MMD and Kolmogorov-Smirnov tests, on the same windows.

    python benchmarks/compare_drift.py FOLDER [--reference 1000] [--windows 100] model=...

FOLDER has a folder for each class. The peer's tests take the features that the model's last linear
layer reads, and one more MMD test takes the monitor's own, standardised. Each test's threshold is
set so that 1% of the same clean windows exceed it.

Alibi Detect asks for NumPy 1, so install it in a folder of its own, and put that on PYTHONPATH:

    pip install --no-deps --target PEER alibi-detect catalogue dill toml 'pandas<3' pytz tzdata \\
        numba llvmlite opencv-python-headless scikit-image lazy-loader imageio
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from alibi_detect.cd import KSDrift, MMDDrift
from benchmarking import composed
from drift import SHIFTS
from torch import Tensor, nn

from deepinv import DriftMonitor
from deepinv.images.folders import ImageFolder, find_images, to_uint8
from deepinv.models.image_model import ImageModel

WINDOW = 64
FALSE_ALARMS = 0.01
CLEAN_WINDOWS = 500
POOL = 2000  # images beside the reference, from which the windows are drawn
TIMED_WINDOWS = 7


class Features(NamedTuple):
    """A row for each image: the monitor's by layer, and those before the last linear layer."""

    by_layer: dict[str, Tensor]
    last: Tensor

    def of(self, indices: Tensor) -> "Features":
        return Features({name: x[indices] for name, x in self.by_layer.items()}, self.last[indices])

    def side_by_side(self) -> Tensor:
        return torch.cat(list(self.by_layer.values()), 1)


def features_of(images: Tensor, model: ImageModel, monitor: DriftMonitor) -> Features:
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    last: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        parts = [monitor.measure(batch) for batch in images.split(WINDOW)]
    by_layer = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return Features(by_layer, torch.cat(last))


class Tests:
    """Each gives a window a score, which grows with the drift."""

    def __init__(self, monitor: DriftMonitor, reference: Features, permutations: int) -> None:
        self._monitor = monitor
        self._spread, self._mean = torch.std_mean(reference.side_by_side(), 0)
        options: dict[str, Any] = {"backend": "pytorch", "n_permutations": permutations}
        self._mmd = MMDDrift(reference.last.numpy(), **options)
        self._wide_mmd = MMDDrift(self._standardised(reference), **options)
        self._ks = KSDrift(reference.last.numpy())
        self.by_name: dict[str, Callable[[Features], float]] = {
            "deepinv": self.deepinv,
            "MMD": self.mmd,
            "KS": self.ks,
            "MMD on deepinv's features": self.wide_mmd,
        }

    def _standardised(self, features: Features) -> np.ndarray:
        return ((features.side_by_side() - self._mean) / self._spread.clamp(min=1e-6)).numpy()

    def deepinv(self, window: Features) -> float:
        return self._monitor.judge(window.by_layer).score

    def mmd(self, window: Features) -> float:
        return float(self._mmd.predict(window.last.numpy())["data"]["distance"])

    def wide_mmd(self, window: Features) -> float:
        return float(self._wide_mmd.predict(self._standardised(window))["data"]["distance"])

    def ks(self, window: Features) -> float:
        """Its Bonferroni correction decides by the lowest p-value, so by the widest distance."""
        return float(self._ks.predict(window.last.numpy())["data"]["distance"].max())

    def scores(self, features: Features, windows: list[Tensor]) -> Tensor:
        """A row for each window, and a column for each test."""
        rows = [[test(features.of(x)) for test in self.by_name.values()] for x in windows]
        return torch.tensor(rows, dtype=torch.float64)


def random_windows(count: int) -> list[Tensor]:
    return [torch.randperm(POOL)[:WINDOW] for _ in range(count)]


def windows_with_more_of_a_class(labels: Tensor, count: int, share: float) -> list[Tensor]:
    """That ``share`` of each is of one class, which changes from window to window."""
    windows, extra, classes = [], round(share * WINDOW), labels.unique()
    for number in range(count):
        order = torch.randperm(POOL)
        ordinary, others = order[: WINDOW - extra], order[WINDOW - extra :]
        members = others[labels[others] == classes[number % len(classes)]]
        windows.append(torch.cat((ordinary, members[:extra])))
    return windows


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    times = []
    for _ in range(TIMED_WINDOWS):
        started = time.process_time()
        work(*arguments)
        times.append(1000 * (time.process_time() - started))
    return median(times)


def print_row(name: str, cells: list[str]) -> None:
    print("|", " | ".join([name, *cells]), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference", type=int, default=1000)
    parser.add_argument("--windows", type=int, default=100, help="for each change")
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    with composed("task=inspect", *overrides) as (_, networks, _):
        model = networks["model"].eval()
    torch.manual_seed(options.seed)
    found = find_images(options.folder)
    data = ImageFolder.of(found, lambda names: range(len(names)), model.input_size, model.framing)
    order = torch.randperm(len(data.labels))[: POOL + options.reference]
    pool, reference = (data.read(order.tolist()) / 255).split([POOL, options.reference])
    monitor = DriftMonitor(model, reference, WINDOW, FALSE_ALARMS)
    trusted, clean = (features_of(images, model, monitor) for images in (reference, pool))

    tests = Tests(monitor, trusted, permutations=1)  # they only give MMD a p-value
    thresholds = tests.scores(clean, random_windows(CLEAN_WINDOWS)).quantile(1 - FALSE_ALARMS, 0)

    def print_alarms(name: str, features: Features, windows: list[Tensor]) -> None:
        rates = (tests.scores(features, windows) > thresholds).double().mean(0)
        print_row(name, [f"{rate:.0%}" for rate in rates.tolist()])

    print_row("change", list(tests.by_name))
    print_row("---", ["---"] * len(thresholds))
    for name, shift in SHIFTS.items():
        shifted = features_of(to_uint8(shift(pool)) / 255, model, monitor)
        print_alarms(name, shifted, random_windows(options.windows))
    windows = windows_with_more_of_a_class(data.labels[order[:POOL]], options.windows, 0.25)
    print_alarms("a quarter from one class", clean, windows)

    window, images = clean.of(torch.arange(WINDOW)), pool[:WINDOW]
    measured = milliseconds(monitor.update, images)
    monitor.close()
    forward = milliseconds(model, images)
    tests = Tests(monitor, trusted, permutations=100)  # the peer's default
    costs = [
        measured - forward,
        milliseconds(tests.mmd, window),
        milliseconds(tests.ks, window),
        milliseconds(tests.wide_mmd, window) + measured - forward,
    ]
    print_row(f"CPU ms beside a forward pass of {forward:.0f}", [f"{x:.0f}" for x in costs])


if __name__ == "__main__":
    main()
