"""The default inversion against experiment=deepinversion at equal time, judged from the files.

    python benchmarks/compare_recipes.py FOLDER model=... verifier=... [overrides]

The paper's recipe gets as many steps as fit into the default's time. Run nothing beside it.
"""

import argparse
from pathlib import Path

import torch
from benchmarking import job, opened, seconds_per_step
from torch import Tensor
from torch.nn import functional as F

from deepinv.evaluation.class_metrics import ClassMetrics
from deepinv.images.loading import read_images

TRIAL_STEPS = 30


def closest_pair(images: Tensor) -> float:
    """The highest correlation between the pixels of two images, mirrored or not."""
    centred = images - images.mean((2, 3), keepdim=True)
    plain, mirrored = (F.normalize(x.flatten(1)) for x in (centred, centred.flip(3)))
    return float(torch.maximum(plain @ plain.T, plain @ mirrored.T).fill_diagonal_(-1).max())


def judge(folder: Path) -> tuple[float, float]:
    with opened(folder) as (_, networks, context):
        model = networks["model"]
        verifier = networks.get("verifier", model)
        data = read_images("images", folder, "t10k", model, context)
        images = context.precision.from_uint8(data.read(range(len(data.labels))))
        running = ClassMetrics(verifier)
        running.add(images, data.labels)
        return running.compute(context.group)[0] or 0.0, closest_pair(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    folder, settings = options.folder, ["task=invert", "log_every=5", *options.overrides]
    ours = job(folder / "default", *settings)
    paper = [*settings, "experiment=deepinversion"]
    trial = job(folder / "trial", *paper, f"task.steps={TRIAL_STEPS}")
    batches = trial["steps"] // TRIAL_STEPS
    steps = round(ours["steps"] / batches * seconds_per_step(ours) / seconds_per_step(trial))
    steps = max(steps, TRIAL_STEPS)
    theirs = job(folder / "deepinversion", *paper, f"task.steps={steps}")
    if (spare := ours["wall"] - theirs["wall"]) > 0.1 * theirs["wall"]:
        (folder / "deepinversion").rename(folder / "too_short")
        steps += round(spare / seconds_per_step(theirs) / batches)
        theirs = job(folder / "deepinversion", *paper, f"task.steps={steps}")

    print("| recipe | steps | seconds | verifier | gap | diversity | closest pair |")
    print("| --- " * 7 + "|")
    for name, run in {"default": ours, "deepinversion": theirs}.items():
        accuracy, closest = judge(folder / name)
        diversity = "" if run["diversity"] is None else f"{run['diversity']:.3f}"
        print(
            f"| {name} | {run['steps']} | {run['wall']:.0f} | {accuracy:.1f}% | "
            f"{run['gap']:.3f} | {diversity} | {closest:.2f} |"
        )


if __name__ == "__main__":
    main()
