"""How often ``DriftMonitor`` raises its alarm, on clean images and on shifted ones.

    python benchmarks/drift.py FOLDER [--reference 3000] [--windows 64 16] model=...

The folder is split at random into the reference and the rest. Windows are drawn from the rest.
"""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from benchmarking import composed
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from deepinv import DriftMonitor
from deepinv.images.folders import to_uint8
from deepinv.images.loading import read_images

DRAWS = 2000


def blurred(x: Tensor, pixels: float = 0.5) -> Tensor:
    line = (-0.5 * (torch.arange(-2, 3) / pixels) ** 2).softmax(0)
    kernel = line.outer(line).expand(x.shape[1], 1, 5, 5)
    return F.conv2d(F.pad(x, [2] * 4, "reflect"), kernel, groups=x.shape[1])


def as_jpeg(x: Tensor, quality: int = 60) -> Tensor:
    decoded = []
    for pixels in to_uint8(x).movedim(1, -1).numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
        decoded.append(np.array(Image.open(file)))
    return torch.from_numpy(np.stack(decoded)).movedim(-1, 1) / 255


SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "red and blue swapped": lambda x: x.flip(1),
    "noise of 0.02": lambda x: x + 0.02 * torch.randn(x.shape),
    "a blur of half a pixel": blurred,
    "JPEG at quality 60": as_jpeg,
    "80% brightness": lambda x: 0.8 * x,
}


def alarm_rate(monitor: DriftMonitor, rows: dict[str, Tensor], count: int) -> float:
    windows = (torch.randperm(count)[: monitor.window] for _ in range(DRAWS))
    reports = (monitor.judge({name: x[some] for name, x in rows.items()}) for some in windows)
    return sum(report.drifted for report in reports) / DRAWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference", type=int, default=3000)
    parser.add_argument("--windows", type=int, nargs="+", default=[64])
    parser.add_argument("--false-alarms", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    with composed("task=inspect", *overrides) as (_, networks, context):
        model = networks["model"].eval()
        data = read_images("data", options.folder, "t10k", model, context, labelled=False)
    torch.manual_seed(options.seed)
    images = data.read(torch.randperm(len(data.labels)).tolist()) / 255
    reference, rest = images[: options.reference], images[options.reference :]
    monitors = [DriftMonitor(model, reference, n, options.false_alarms) for n in options.windows]
    print("| shift |", *(f"alarms in windows of {n} |" for n in options.windows))
    print("| --- " * (len(monitors) + 1) + "|")
    for name, shift in SHIFTS.items():
        parts = [monitors[0].measure(to_uint8(shift(x)) / 255) for x in rest.split(64)]
        rows = {layer: torch.cat([part[layer] for part in parts]) for layer in parts[0]}
        rates = (alarm_rate(monitor, rows, len(rest)) for monitor in monitors)
        print(f"| {name} |", *(f"{rate:.1%} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
