"""``task=inspect``: how far a folder of images is from the model's statistics, layer by layer."""

import math
from functools import partial
from statistics import fmean

import torch

from deepinv.callbacks.base import StepMetrics
from deepinv.errors import UserError, oom_hint
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.execution.context import Context
from deepinv.images.datasets import fingerprint, read_batch
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.noise import noise_images
from deepinv.images.provenance import are_synthetic
from deepinv.models.image_model import ImageModel
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report
from deepinv.runs.config import Config, InspectConfig
from deepinv.runs.model_builders import build_teacher
from deepinv.runs.task_run import TaskRun
from deepinv.statistics.layers import Layer, has_statistics, is_sample_norm
from deepinv.statistics.moments import Moments
from deepinv.statistics.targets import (
    FILE,
    Targets,
    check_targets,
    read_targets,
    save_moments,
    target_tensors,
)


def _placeholders(model: ImageModel, targets: Targets) -> dict[str, Moments]:
    """Targets for the LayerNorm and GroupNorm layers that have none, so that they are measured."""
    layers = (Layer(k, v) for k, v in model.network.named_modules() if is_sample_norm(v))
    return {
        one.name: Moments(0, torch.zeros(one.channels), torch.ones(one.channels))
        for one in layers
        if one.name not in targets
    }


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    task, group = config.task, context.group
    assert isinstance(task, InspectConfig)
    folder, argument = task.data or config.eval.data, "data" if task.data else "eval_data"
    if folder is None:
        raise UserError("task=inspect needs a folder of images as task.data")
    with context.world.sync_errors():
        model, targets = build_teacher(config, context), read_targets(config.statistics.targets)
        check_targets(model.network, targets)
        unaimed = _placeholders(model, targets)
        if not (unaimed or targets or has_statistics(model.network)):
            raise UserError(
                "the model has no BatchNorm, LayerNorm or GroupNorm layer to measure at"
            )
        data = read_images(argument, folder, "t10k", model, context, labelled=False, streamed=True)
        gallery = gallery_as_seen(data, model, context.precision, are_synthetic(data))
    count, each = len(data.labels), math.ceil(task.batch_size / group.size)
    most, divergence = min(each, task.micro_batch or each), config.statistics.divergence
    seen, noise = (
        ImageEvaluator(
            model, None, {**targets, **unaimed}, context, most=most, divergence=divergence
        )
        for _ in range(2)
    )
    images = noise_images(model, context.rng.at("noise"), group.shard(task.batch_size), context)
    noise.add(images, torch.full([len(images)], -1))

    def gaps_of(evaluator: ImageEvaluator) -> dict[str, float]:
        return {name: gap for name, gap in evaluator.moments.gaps.items() if name not in unaimed}

    def metrics(is_last: bool, _: bool) -> StepMetrics:
        gaps = gaps_of(seen)
        values = dict.fromkeys(("loss", "loss/statistics"), sum(gaps.values())) if gaps else {}
        values |= {f"gap/{name}": gap for name, gap in gaps.items()}
        return StepMetrics(values, gallery if is_last else None)

    steps = math.ceil(count / task.batch_size)
    inputs = {"model": model.tensors(), argument: fingerprint(data), **target_tensors(targets)}
    with run.job(steps, count / steps, inputs, {"model": model}).running() as job:
        job.callbacks.on_state("assessment", seen)
        with job.callbacks.around_loop(), oom_hint("task.micro_batch"):
            for step in range(job.done + 1, steps + 1):
                seen.add(*read_batch(data, (step - 1) * task.batch_size, task.batch_size, context))
                job.callbacks.on_step(step, partial(metrics, step == steps))
                job.callbacks.on_safe_point(step, force=step == steps)
    gaps, noise_gaps = gaps_of(seen), gaps_of(noise)
    gap, noise_gap = (fmean(one.values()) if one else None for one in (gaps, noise_gaps))
    lines = {
        "images": f"{count:,} in {folder}",
        "moments": f"of {len(seen.moments.moments)} layers, for statistics.targets",
    }
    if gaps:
        first, widest = next(iter(gaps)), sorted(gaps, key=gaps.__getitem__, reverse=True)[:3]
        lines["gap"] = f"{gap:.3f} on average (control: noise {noise_gap:.3f})"
        lines["first"] = f"{first} {gaps[first]:.3f}"
        lines["widest"] = ", ".join(f"{name} {gaps[name]:.3f}" for name in widest)
    control = {"gap": noise_gap, "gaps": noise_gaps}
    results = {"images": count, "gap": gap, "gaps": gaps, "controls": {"noise": control}}
    report = Report.of(
        job, config, model, results, lines, {"images": gaps, "noise": noise_gaps} if gaps else None
    )
    return JobOutput(report, {FILE: partial(save_moments, seen.moments.moments)})
