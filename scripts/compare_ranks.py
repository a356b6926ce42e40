"""Invert on one rank and on two, with one thread each, taking turns.

python scripts/compare_ranks.py FOLDER model=timm model.name=resnet50.a1_in1k
"""

import os
import sys
from pathlib import Path
from statistics import median

from benchmarking import job, seconds_per_step

FULL_SIZE = ["synthesis.stages=[[1.0,1.0]]", "task.images=16", "task.batch_size=16"]


def main() -> None:
    folder, overrides = Path(sys.argv[1]), sys.argv[2:]
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = ["task=invert", *FULL_SIZE, "task.steps=12", "log_every=1", *overrides]
    times: dict[int, list[float]] = {1: [], 2: []}
    for turn in range(3):
        for ranks, own in times.items():
            own.append(seconds_per_step(job(folder / f"{turn}-{ranks}", *settings, ranks=ranks)))
    for ranks, own in times.items():
        spread = ", ".join(f"{1000 * one:,.0f}" for one in own)
        print(f"| {ranks} | {spread} | {median(times[1]) / median(own):.2f} |")


if __name__ == "__main__":
    main()
