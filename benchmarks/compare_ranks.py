"""Time whole jobs on one rank and on two, with one thread for each rank. Run nothing beside it.

    python benchmarks/compare_ranks.py DATA [--only invert distill ratio quantize] [--limit 1.74]

DATA holds cifar_resnet.py and resnet32-d509ac18.th, which docs/results.md lists. The limit is what
the machine allows: the speed-up of two separate processes that each invert half of the images.
Overrides after DATA go to every job.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarking import job

_IMAGES = 256


def jobs(data: Path) -> dict[str, list[str]]:
    cifar = [
        "model=custom",
        f"model.factory='{data}/cifar_resnet.py:resnet32'",
        f"model.weights='{data}/resnet32-d509ac18.th'",
        "model.input_size=[3,32,32]",
        "model.mean=[0.485,0.456,0.406]",
        "model.std=[0.229,0.224,0.225]",
    ]
    student = ["student=custom", f"student.factory='{data}/cifar_resnet.py:small'"]
    return {
        "invert": ["task=invert", f"task.images={_IMAGES}", *cifar],
        "distill": ["task=distill", "task.effort=0.2", *cifar, *student],
        "ratio": ["task=prune", "task.ratio=auto", "task.effort=0.5", *cifar],
        "quantize": ["task=quantize", "model=timm", "model.name=resnet50.a1_in1k"],
    }


def seconds_side_by_side(*commands: list[str], ranks: int = 1) -> float:
    """From the start of all ``commands`` to the end of the last."""
    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(commands)) as pool:
        began = time.perf_counter()
        running = [
            pool.submit(job, Path(folder, str(index)), *overrides, ranks=ranks)
            for index, overrides in enumerate(commands)
        ]
        for future in running:
            future.result()
        return time.perf_counter() - began


def main() -> None:
    names = list(jobs(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--limit", type=float, help="from an earlier run, to save measuring it")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    commands = {name: [*words, *options.overrides] for name, words in jobs(options.data).items()}

    @cache
    def on_one_rank(name: str) -> float:
        return seconds_side_by_side(commands[name])

    def show(label: str, alone: float, together: float) -> None:
        gain = alone / together
        cells = f"{alone:.0f} | {together:.0f} | {gain:.2f} | {gain / limit:.0%}"
        print(f"| {label} | {cells} |", flush=True)

    print("| job | seconds on one rank | on two | times faster | share of the limit |")
    print("| --- " * 5 + "|", flush=True)
    limit = options.limit
    if limit is None:
        half = [*commands["invert"], f"task.images={_IMAGES // 2}"]
        apart = seconds_side_by_side([*half, "seed=0"], [*half, "seed=1"])
        limit = on_one_rank("invert") / apart
        show("the limit: two separate processes", on_one_rank("invert"), apart)
    for name in options.only:
        show(name, on_one_rank(name), seconds_side_by_side(commands[name], ranks=2))


if __name__ == "__main__":
    main()
