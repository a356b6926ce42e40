"""The verdict without data, against what compressed models really lose.

    python benchmarks/compare_verdicts.py DATA CACHE [--models resnet20 ...] [--seeds 5]

DATA holds the images and models that docs/results.md lists. CACHE keeps the trained models, the
jobs' results, the held-out images and every measurement, so a second run only decides again.
Empty it after changing how images are drawn or compared.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from spoiling import refined_drawings, variant
from verdict_models import FIRST_HALF, SECOND_HALF, Places, Subject

from deepinv.distributed.launch import World
from deepinv.evaluation.fidelity import Agreement, Comparison, Interval
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.images.idx import LabelledImages

# A result is good if it loses less than the first, and bad if it loses more than the second.
LIMITS = {"points": (1, 5), "% of AP": (3, 10), "% of overlap": (3, 10), "dB": (0.2, 1)}
RESULTS = {
    "resnet20": "quantize-8 round-6 round-4 round-3.5 thin-30 thin-50 clip-100 clip-50 clip-30 "
    "prune-15 prune-40",
    "mobilenetv3": "default-8 round-9 round-8 round-7 thin-5 clip-100 clip-60",
    "fastestdet": "round-8 round-6 round-5 thin-10 clip-100 clip-30",
    "fastestdet-folded": "quantize-8 round-6",
    "espnetv2": "round-8 round-6 round-5 clip-50",
    "denoiser": "quantize-8 round-6 round-5 round-4 thin-10 thin-30 clip-50 clip-20 prune-20 "
    "prune-60",
    "yolov8-style": "quantize-8 round-5 round-4 round-3 round-2.5 thin-30 thin-50 clip-50 clip-25 "
    "prune-10 prune-50",
    "ocr-recogniser": "round-10 round-8 round-7",
    "fashion": "quantize-8 round-5 round-4 round-3 round-2 thin-30 thin-70 clip-50 clip-15 "
    "prune-20 student-10 student-300",
    "fashion-folded": "default-8 round-5 round-3 round-2",
    "resnet18": "round-8 round-6 round-4",
    "vit-small": "round-8 round-3.5",
    "denoiser-without-norm": "default-8 round-7 round-6 round-4 thin-10 thin-40 clip-30",
    "yolov5-style": "quantize-8 round-6 round-4 round-2.5 thin-20 thin-50 clip-25 prune-10",
    "ocr-detector": "round-8 round-6 round-4",
    "ocr-angle": "round-8 round-7 round-6 round-4 round-3",
    "cat-or-dog": "round-8 round-6 round-4 round-3.5 round-3 thin-30 thin-50 clip-30",
    "shirt-or-top": "round-8 round-5 round-4 round-3 round-2.5 thin-30 thin-50 clip-30",
    "resnet32": "round-8 round-6 round-4 round-3.5 thin-30 thin-50 clip-30",
    "deer-or-bird": "round-8 round-6 round-4 round-3.5 round-3 thin-50 clip-30",
    "three-tops": "round-8 round-5 round-4 round-3 thin-30 thin-50 clip-30",
}


def comparison(subject: Subject, at: Places, seed: int, is_pruned: bool) -> Comparison:
    """On the held-out images of a job with that seed."""
    context, path = replace(at.context, rng=RngKey(seed)), at.cache / f"held-out-{seed}"
    if not path.exists():
        save_file({"images": refined_drawings(subject.model, 32, "held-out", seed=seed)}, path)
    data = LabelledImages(load_file(path)["images"], torch.full([32], -1))
    return Comparison(subject.model, data, context, 32, held_out=True, retrained=is_pruned)


def remembered(path: Path, measure: Any) -> Any:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def judged(name: str, at: Places, seeds: int) -> list[tuple[str, str, list[str]]]:
    """For each result of one model: its name, how good it really is, and each seed's verdict."""
    subject, rows = (FIRST_HALF | SECOND_HALF)[name](at), []
    model, compare = subject.model, cache(partial(comparison, subject, at))
    before = remembered(at.cache / "original.score", lambda: subject.score(model.for_user()))
    for how in RESULTS[name].split():
        result = cache(lambda how=how: variant(how, model, at.cache))
        after = remembered(
            at.cache / f"{how}.score", lambda r=result: subject.score(r().for_user())
        )
        lost = 100 * (1 - after / before) if "%" in subject.unit else before - after
        good, bad = LIMITS[subject.unit]
        truth = "good" if lost < good else "bad" if lost > bad else "between"
        answers, estimates = list[str](), []
        for seed in range(seeds):
            path = at.cache / f"{how}-{seed}.json"
            which = seed, how.startswith("prune")
            saved = remembered(path, lambda r=result, which=which: compare(*which)(r())[:5])
            seen = Agreement._make(
                [Interval(*one) for one in saved[:3]] + saved[3:] + [None, None, ()]
            )
            evidence = Evidence(seen, is_new_student=how.startswith("student"))
            answers.append(decide(evidence, model.kind, tolerance=3).answer)
            estimates.append((seen.fidelity.value, seen.error.value))
        fidelities, errors = (sorted(one) for one in zip(*estimates, strict=True))
        print(
            f"| {name} | {how} | {lost:.2f} {subject.unit} | {truth} "
            f"| {fidelities[0]:.1f} to {fidelities[-1]:.1f} | {errors[0]:.2f} to {errors[-1]:.2f} "
            f"| {', '.join(f'{n} {answer}' for answer, n in Counter(answers).items())} |",
            flush=True,
        )
        rows.append((how, truth, answers))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--models", nargs="*", default=list(RESULTS), choices=list(RESULTS))
    parser.add_argument("--seeds", type=int, default=5)
    options, cpu = parser.parse_args(), torch.device("cpu")
    context = Context(World.of(None, False, cpu), Precision("fp32", cpu), RngKey(0))
    for title, half in (("first", FIRST_HALF), ("second", SECOND_HALF)):
        print("| model | change | lost | truth | estimate | channel error | verdicts |")
        print("| --- " * 7 + "|")
        rows = []
        for name in (name for name in options.models if name in half):
            (folder := options.cache / name).mkdir(parents=True, exist_ok=True)
            with torch.no_grad(), retain_freed_memory(cpu):
                rows += judged(name, Places(options.data, folder, context), options.seeds)
        print(f"\nThe {title} half has {len(rows)} results.")
        for truth in ("good", "between", "bad"):
            own = [answers for _, one, answers in rows if one == truth]
            print(f"{len(own)} {truth}: {dict(Counter(one for each in own for one in each))}")
        print(f"{sum({'pass', 'fail'} <= set(row[2]) for row in rows)} both pass and fail\n")


if __name__ == "__main__":
    main()
