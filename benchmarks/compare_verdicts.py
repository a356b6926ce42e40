"""The verdict without data, against what compressed models really lose.

    python benchmarks/compare_verdicts.py DATA CACHE [--half second] [--models ...] [--seeds 3]

DATA holds the images and models that docs/results.md lists. CACHE keeps the trained models, the
jobs' results, the held-out images and every measurement, so a second run only decides again.
Empty it after changing how images are drawn or compared. Tune on the first half alone.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from operator import eq
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import small_models
import torch
from safetensors.torch import load_file, save_file
from spoiling import refined_drawings, variant
from verdict_models import FIRST_HALF, SECOND_HALF, Places, Subject, in_batches

from deepinv.distributed.launch import World
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.intervals import Interval
from deepinv.evaluation.margins import Margins
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.images.idx import LabelledImages
from deepinv.images.tone import Tone
from deepinv.models.image_model import ModelBase
from deepinv.models.input_range.memory import Memory

HALVES = {"first": FIRST_HALF, "second": SECOND_HALF}
TRUTHS = ("good", "between", "bad")
# A result is good if it loses less than the first, and bad if it loses more than the second.
LIMITS = {"points": (1, 5), "% of AP": (3, 10), "% of overlap": (3, 10), "dB": (0.2, 1)}
OF_SMALL_MODELS = "default-8 onnxruntime-8 nncf-8 round-6 round-5 round-4 thin-30 clip-40 prune-20"
RESULTS = {
    **dict.fromkeys(small_models.FIRST_HALF | small_models.SECOND_HALF, OF_SMALL_MODELS),
    "cifar-plain": f"{OF_SMALL_MODELS} auto-0",
    "efficientnet": "onnxruntime-8 round-7",
    "resnet50": "round-8 round-6",
    "resnet20": "quantize-8 round-6 round-4 round-3.5 thin-30 thin-50 clip-100 clip-50 clip-30 "
    "prune-15 prune-40",
    "mobilenetv3": "default-8 onnxruntime-8 round-9 round-8 round-7 thin-5 clip-100 clip-60",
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
    "resnet18": "default-8 onnxruntime-8 nncf-8 round-8 round-6 round-4",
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


class Row(NamedTuple):
    """One result: how good it really is, and for each seed its verdict and estimated fidelity."""

    change: str
    truth: str
    real_fidelity: float | None  # of a classifier
    verdicts: list[str]
    estimates: list[Interval]


def comparison(subject: Subject, at: Places, seed: int, is_pruned: bool) -> Comparison:
    """On the held-out images of a job with that seed."""
    model, path = subject.model, at.cache / f"held-out-{seed}"
    context = replace(at.context, rng=RngKey(seed))
    if not path.exists():
        save_file({"images": refined_drawings(model, 32, "held-out", seed=seed)}, path)
    data = LabelledImages(load_file(path)["images"], torch.full([32], -1))
    margins = None
    if model.kind.has_choices:
        margins = Margins.of(model, Tone.of(model, Memory.of(model, context)), context)
    return Comparison(model, data, context, 32, held_out=True, retrained=is_pruned, margins=margins)


def remembered(path: Path, measure: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def on_real_images(subject: Subject, model: ModelBase) -> dict[str, Any]:
    """Its score, and a classifier's answers."""
    if subject.images is None or subject.labels is None:
        return {"score": subject.score(model.for_user()), "answers": None}
    answers = in_batches(model.for_user(), subject.images).argmax(1)
    score = 100 * float((answers == subject.labels).float().mean())
    return {"score": score, "answers": answers.tolist()}


def restored(saved: dict[str, Any]) -> Agreement:
    intervals: dict[str, Any] = {
        key: Interval(*x) for key, x in saved.items() if isinstance(x, list) and x
    }
    return Agreement(**(saved | intervals))


def judged(name: str, at: Places, seeds: int) -> Iterator[Row]:
    subject = (FIRST_HALF | SECOND_HALF)[name](at)
    model, compare = subject.model, cache(partial(comparison, subject, at))
    result = cache(partial(variant, model=model, real_images=subject.images, cache=at.cache))
    before = remembered(at.cache / "original.json", lambda: on_real_images(subject, model))

    def without_data(change: str, seed: int) -> Agreement:
        def measure() -> dict[str, Any]:
            is_pruned = change.startswith(("prune", "auto"))
            return compare(seed, is_pruned)(result(change))._replace(worst=())._asdict()

        return restored(remembered(at.cache / f"{change}-seed-{seed}.json", measure))

    def row(change: str) -> Row:
        path = at.cache / f"{change}.json"
        after = remembered(path, lambda: on_real_images(subject, result(change)))
        lost = before["score"] - after["score"]
        if "%" in subject.unit:
            lost *= 100 / before["score"]
        good, bad = LIMITS[subject.unit]
        truth = "good" if lost < good else "bad" if lost > bad else "between"
        real_fidelity = None
        if after["answers"]:
            real_fidelity = 100 * mean(map(eq, before["answers"], after["answers"]))

        agreements = [without_data(change, seed) for seed in range(seeds)]
        is_student = change.startswith("student")
        verdicts: list[str] = [
            decide(Evidence(agreement, is_new_student=is_student), model.kind, tolerance=3).answer
            for agreement in agreements
        ]
        cells = [
            f"{name}, {before['score']:.1f}",
            change,
            f"{lost:.2f} {subject.unit}",
            truth,
            "" if real_fidelity is None else f"{real_fidelity:.1f}",
            agreements[0].fidelity.text(),
            f"{agreements[0].error.value:.2f}",
            ", ".join(f"{count} {answer}" for answer, count in Counter(verdicts).items()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        estimates = [] if is_student else [agreement.fidelity for agreement in agreements]
        return Row(change, truth, real_fidelity, verdicts, estimates)

    return map(row, RESULTS[name].split())


def print_intervals(title: str, rows: list[Row]) -> None:
    """How often the classifiers' intervals cover the real fidelity, and how wide they are."""
    covers, widths = [], []
    for row in rows:
        if row.real_fidelity is not None:
            covers += [low <= row.real_fidelity <= high for _, low, high in row.estimates]
            widths += [high - low for _, low, high in row.estimates]
    if covers:
        coverage = f"{sum(covers)} of {len(covers)} intervals cover the real fidelity"
        print(f"{title}: {coverage}, and their median width is {median(widths):.1f}")


def print_totals(rows: list[Row]) -> None:
    groups = {truth: [row for row in rows if row.truth == truth] for truth in TRUTHS}
    groups["good default INT8"] = [row for row in groups["good"] if row.change == "default-8"]
    for title, group in groups.items():
        verdicts = Counter(verdict for row in group for verdict in row.verdicts)
        print(f"{len(group)} {title}: {dict(verdicts)}")
    print_intervals("All classifiers", rows)
    for truth in TRUTHS:
        print_intervals(f"Those that are {truth}", groups[truth])
    print(f"{sum({'pass', 'fail'} <= set(row.verdicts) for row in rows)} both pass and fail\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--half", choices=list(HALVES), default="first")
    parser.add_argument("--models", nargs="*", default=list(RESULTS), choices=list(RESULTS))
    parser.add_argument("--seeds", type=int, default=3)
    options, cpu = parser.parse_args(), torch.device("cpu")
    context = Context(World.of(None, False, cpu), Precision("fp32", cpu), RngKey(0))
    print("| model, score | change | lost | truth | real fidelity | estimate | error | verdicts |")
    print("| --- " * 8 + "|")
    rows: list[Row] = []
    for name in (name for name in options.models if name in HALVES[options.half]):
        (folder := options.cache / name).mkdir(parents=True, exist_ok=True)
        with torch.no_grad(), retain_freed_memory(cpu):
            rows += judged(name, Places(options.data, folder, context), options.seeds)
    print(f"\nThe {options.half} half has {len(rows)} results.")
    print_totals(rows)


if __name__ == "__main__":
    main()
