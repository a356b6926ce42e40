"""What the jvp regularizer buys: off, norm and match, at equal time, clean and under noise.

    OMP_NUM_THREADS=1 python benchmarks/compare_jvp.py FOLDER --jobs 2 eval.data=... [overrides]

Each kind gets as many steps as fit into the time that the settings take as they are.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

import torch
from benchmarking import job, opened, seconds_per_step

from deepinv.images.datasets import batches
from deepinv.images.loading import read_eval_images

KINDS, SEEDS, NOISES = ("none", "norm", "match"), (0, 1, 2), (0.0, 0.3, 0.6)


@torch.no_grad()
def accuracies(folder: Path) -> list[float]:
    """With Gaussian noise of each of ``NOISES`` standard deviations of the data, not clipped."""
    weights = {"weights": folder / "student.safetensors"}
    with opened(folder, student=weights) as (config, networks, context):
        teacher, student = networks["model"], networks["student"].eval()
        data = read_eval_images(config.eval.data, teacher, context)
        assert data is not None, "eval.data is needed"
        generator, correct = torch.Generator().manual_seed(0), torch.zeros(len(NOISES))
        for images, labels in batches(data, 500, context):
            noise = torch.randn(images.shape, generator=generator).to(images) * teacher.std
            for index, size in enumerate(NOISES):
                correct[index] += int((student(images + size * noise).argmax(1) == labels).sum())
        return (100 * correct / len(data.labels)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--steps", type=int, default=2500, help="those of jvp.kind=norm")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()

    def run(kind: str, seed: int, steps: int, name: str) -> dict[str, float]:
        settings = [f"jvp.kind={kind}", f"seed={seed}", f"task.steps={steps}", "eval.every=1000000"]
        return job(options.folder / f"{name}-{kind}-{seed}", *options.overrides, *settings)

    with ThreadPoolExecutor(options.jobs) as pool:
        trials = pool.map(lambda kind: seconds_per_step(run(kind, 0, 301, "trial")), KINDS)
        pace = dict(zip(KINDS, trials, strict=True))
        steps = {kind: round(options.steps * pace["norm"] / pace[kind]) for kind in KINDS}
        pairs = [(kind, seed) for seed in SEEDS for kind in KINDS]
        runs = pool.map(lambda pair: run(pair[0], pair[1], steps[pair[0]], "run")["seconds"], pairs)
        seconds = dict(zip(pairs, runs, strict=True))
    print("| `jvp.kind` | steps | seconds | clean | noise 0.3 | noise 0.6 |\n" + "| --- " * 6 + "|")
    for kind in KINDS:
        scores = zip(*(accuracies(options.folder / f"run-{kind}-{s}") for s in SEEDS), strict=True)
        cells = " | ".join(f"{fmean(one):.2f} ± {stdev(one):.2f}" for one in scores)
        took = fmean(seconds[kind, seed] for seed in SEEDS)
        print(f"| `{kind}` | {steps[kind]:,} | {took:.0f} | {cells} |")


if __name__ == "__main__":
    main()
