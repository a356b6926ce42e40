"""What the jvp regularizer buys: at equal steps, clean and under noise.

OMP_NUM_THREADS=1 python benchmarks/compare_jvp.py FOLDER --jobs 2 eval.data=... [overrides]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

import torch
from benchmarking import job, opened

from deepinv.images.datasets import batches
from deepinv.images.loading import read_eval_images

SEEDS, NOISES = (0, 1, 2), (0.0, 0.3, 0.6)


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
    parser.add_argument("--kinds", nargs="+", default=["none", "norm"])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()

    def run(kind: str, seed: int) -> float:
        settings = [f"jvp.kind={kind}", f"seed={seed}", "eval.every=1000000"]
        return job(options.folder / f"{kind}-{seed}", *options.overrides, *settings)["seconds"]

    pairs = [(kind, seed) for seed in SEEDS for kind in options.kinds]
    with ThreadPoolExecutor(options.jobs) as pool:
        seconds = dict(zip(pairs, pool.map(lambda pair: run(*pair), pairs), strict=True))
    print("| `jvp.kind` | seconds | clean | noise 0.3 | noise 0.6 |\n" + "| --- " * 5 + "|")
    for kind in options.kinds:
        scores = zip(*(accuracies(options.folder / f"{kind}-{s}") for s in SEEDS), strict=True)
        cells = " | ".join(f"{fmean(one):.2f} ± {stdev(one):.2f}" for one in scores)
        print(f"| `{kind}` | {fmean(seconds[kind, seed] for seed in SEEDS):.0f} | {cells} |")


if __name__ == "__main__":
    main()
