"""The default inversion against experiment=deepinversion at equal time, judged from the files.

    python scripts/compare_recipes.py FOLDER model=... verifier=... [overrides]

The paper's recipe gets as many steps as fit into the default's time. Run nothing beside it.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.nn import functional as F

from deepinv.config import parse
from deepinv.data.judging import Judge
from deepinv.distributed.launch import join
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.precision import Precision
from deepinv.tasks.images import read_images
from deepinv.tasks.models import build_model, build_verifier

TRIAL_STEPS = 30


def invert(folder: Path, *overrides: str) -> dict[str, Any]:
    """The summary of a job, with the seconds of its whole command and of its steps alone."""
    command = [sys.executable, "-m", "deepinv", "task=invert", "wandb.mode=disabled", "log_every=5"]
    started = time.perf_counter()
    subprocess.run([*command, *overrides, f"output_dir='{folder}'"], check=True, stdout=sys.stderr)
    wall = time.perf_counter() - started
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    # The first step also warms up, and the last also saves and judges.
    timed = pairwise(rows[:-1])
    seconds = sum((b["step"] - a["step"]) / b["throughput/steps_per_second"] for a, b in timed)
    per_step = seconds / (rows[-2]["step"] - 1)
    return json.loads((folder / "summary.json").read_text()) | {"wall": wall, "step": per_step}


def closest_pair(images: Tensor) -> float:
    """The highest correlation between the pixels of two images, mirrored or not."""
    centred = images - images.mean((2, 3), keepdim=True)
    plain, mirrored = (F.normalize(x.flatten(1)) for x in (centred, centred.flip(3)))
    return float(torch.maximum(plain @ plain.T, plain @ mirrored.T).fill_diagonal_(-1).max())


def judge(folder: Path, context: Context) -> tuple[float, float]:
    config = parse(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8")))
    model = build_model("model", config.model, context).eval()
    verifier = build_verifier(config.verifier, model, context) or model
    data = read_images("images", folder, "t10k", model, context)
    images = context.precision.from_bytes(data.read(range(len(data.labels))))
    tally = Judge(verifier, verifier.input_size)
    tally.add(images, data.labels)
    return tally.verdict(context.group)[0], closest_pair(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    folder, paper = options.folder, [*options.overrides, "experiment=deepinversion"]
    runs = {"default": invert(folder / "default", *options.overrides)}
    trial = invert(folder / "trial", *paper, f"task.steps={TRIAL_STEPS}", "eval.data=null")
    batches = trial["steps"] // TRIAL_STEPS
    steps = round(runs["default"]["steps"] / batches * runs["default"]["step"] / trial["step"])
    runs["deepinversion"] = invert(folder / "deepinversion", *paper, f"task.steps={steps}")

    print("| recipe | steps | seconds | verifier | gap | diversity | closest pair |")
    print("| --- " * 7 + "|")
    with join() as world:
        context = Context(world, Precision("fp32", world.device), Draws(0))
        for name, run in runs.items():
            accuracy, closest = judge(folder / name, context)
            diversity = "" if run["diversity"] is None else f"{run['diversity']:.3f}"
            print(
                f"| {name} | {run['steps']} | {run['wall']:.0f} | {accuracy:.1f}% | "
                f"{run['gap']:.3f} | {diversity} | {closest:.2f} |"
            )


if __name__ == "__main__":
    main()
