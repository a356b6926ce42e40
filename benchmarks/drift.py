"""How often ``DriftMonitor`` raises its alarm, on clean images and on shifted ones.

    python benchmarks/drift.py FOLDER [--reference 3000] [--windows 64 16] model=...
    python benchmarks/drift.py FOLDER --overhead BATCH [--share 0.1] model=...

The folder is split at random into the reference and the rest. Windows are drawn from the rest.
With ``--overhead`` it prints what ``watch`` adds to the CPU time of serving batches of that size.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from benchmarking import composed
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv import DriftMonitor
from deepinv.images.folders import to_uint8
from deepinv.images.loading import read_images

DRAWS = 2000
ROUNDS = 7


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


@torch.inference_mode()
def overhead(model: nn.Module, reference: Tensor, batch: int, share: float) -> None:
    """Rounds with no hooks on the model take turns with watched ones."""
    monitor, x = DriftMonitor(model, reference), reference[:batch]
    requests = max(round(20 / share / batch), 2)

    def plain() -> None:
        model(x)

    def watched() -> None:
        with monitor.watch(share=share):
            model(x)

    def seconds(serve: Callable[[], None]) -> float:
        serve()
        started = time.process_time()
        for _ in range(requests):
            serve()
        elapsed = time.process_time() - started
        monitor.close()
        return elapsed / requests

    rounds = [(seconds(plain), seconds(watched)) for _ in range(ROUNDS)]
    added = sorted(after / before - 1 for before, after in rounds)
    print(
        f"{1000 * median(before for before, _ in rounds):.1f} ms a request. watch adds "
        f"{median(added):.1%} (from {added[0]:.1%} to {added[-1]:.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference", type=int, default=3000)
    parser.add_argument("--windows", type=int, nargs="+", default=[64])
    parser.add_argument("--false-alarms", type=float, default=0.01)
    parser.add_argument("--overhead", type=int, metavar="BATCH")
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    with composed("task=inspect", *overrides) as (_, networks, context):
        model = networks["model"].eval()
        data = read_images("data", options.folder, "t10k", model, context, labelled=False)
    torch.manual_seed(options.seed)
    images = data.read(torch.randperm(len(data.labels)).tolist()) / 255
    reference, rest = images[: options.reference], images[options.reference :]
    if options.overhead:
        overhead(model, reference, options.overhead, options.share)
        return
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
