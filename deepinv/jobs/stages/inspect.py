"""``task=inspect``: how far a folder of images is from the model's statistics, layer by layer."""

import math
from functools import partial
from statistics import fmean

import torch

from deepinv.errors import UserError, oom_hint, setting
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.events.job import Job, StepMetrics
from deepinv.images.datasets import fingerprint, read_batch
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.noise import noise_images
from deepinv.images.provenance import are_synthetic
from deepinv.jobs.stage import Stage, State
from deepinv.models.image_model import ImageModel
from deepinv.options import InspectOptions
from deepinv.statistics.layers import Layer, has_statistics, is_sample_norm
from deepinv.statistics.moments import Moments
from deepinv.statistics.targets import (
    FILE,
    Targets,
    save_moments,
)


def _placeholders(model: ImageModel, targets: Targets) -> dict[str, Moments]:
    """Targets for the LayerNorm and GroupNorm layers that have none, so that they are measured."""
    layers = (Layer(k, v) for k, v in model.network.named_modules() if is_sample_norm(v))
    return {
        one.name: Moments(0, torch.zeros(one.channels), torch.ones(one.channels))
        for one in layers
        if one.name not in targets
    }


class Inspect(Stage):
    """Streams the folder through the model, and saves the moments that it measures."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        model, context, targets = state.original, state.context, state.guidance.targets
        self._task = task = state.plan.task_as(InspectOptions)
        if task.data is None:
            raise UserError(f"task=inspect needs a folder of images as {setting('data')}")
        self._unaimed = _placeholders(model, targets)
        if not (self._unaimed or targets or has_statistics(model.network)):
            raise UserError(
                "the model has no BatchNorm, LayerNorm or GroupNorm layer to measure at"
            )
        with context.world.sync_errors():
            self._data = data = read_images(
                "data", task.data, "t10k", model, context, labelled=False, streamed=True
            )
            self._gallery = gallery_as_seen(data, model, context.precision, are_synthetic(data))
            state.inputs["data"] = fingerprint(data)
        self.steps = math.ceil(len(data.labels) / task.batch_size)
        self.batch_size = len(data.labels) / self.steps

    def seconds(self) -> float:
        return 1.5 * len(self._data.labels) * self.state.forward_seconds()

    def _evaluator(self) -> ImageEvaluator:
        state, task = self.state, self._task
        each = math.ceil(task.batch_size / state.context.group.size)
        return ImageEvaluator(
            state.original,
            None,
            {**state.guidance.targets, **self._unaimed},
            state.context,
            most=min(each, task.micro_batch or each),
            divergence=state.plan.statistics.divergence,
        )

    def _gaps(self, evaluator: ImageEvaluator) -> dict[str, float]:
        return {k: gap for k, gap in evaluator.moments.gaps.items() if k not in self._unaimed}

    def run(self, job: Job) -> None:
        state, context, size = self.state, self.state.context, self._task.batch_size
        seen, noise, count = self._evaluator(), self._evaluator(), len(self._data.labels)
        shard = context.group.shard(size)
        images = noise_images(state.original, context.rng.at("noise"), shard, context)
        noise.add(images, torch.full([len(images)], -1))

        def metrics(_: bool) -> StepMetrics:
            gaps = self._gaps(seen)
            values = dict.fromkeys(("loss", "loss/statistics"), sum(gaps.values())) if gaps else {}
            values |= {f"gap/{name}": gap for name, gap in gaps.items()}
            return StepMetrics(values, self._gallery if job.done == self.steps else None)

        job.track("assessment", seen)
        with job.loop(), oom_hint(setting("micro_batch")):
            for step in range(job.done + 1, self.steps + 1):
                seen.add(*read_batch(self._data, (step - 1) * size, size, context))
                job.step(step, metrics)
                job.safe_point(step, force=step == self.steps)

        gaps, noise_gaps = self._gaps(seen), self._gaps(noise)
        gap, noise_gap = (fmean(one.values()) if one else None for one in (gaps, noise_gaps))
        state.lines["images"] = f"{count:,} in {self._task.data}"
        state.lines["moments"] = (
            f"of {len(seen.moments.moments)} layers, for {setting('statistics_targets')}"
        )
        if gaps:
            first, widest = next(iter(gaps)), sorted(gaps, key=gaps.__getitem__, reverse=True)[:3]
            state.lines["gap"] = f"{gap:.3f} on average (control: noise {noise_gap:.3f})"
            state.lines["first"] = f"{first} {gaps[first]:.3f}"
            state.lines["widest"] = ", ".join(f"{name} {gaps[name]:.3f}" for name in widest)
            state.gaps = {"images": gaps, "noise": noise_gaps}
        controls = {"noise": {"gap": noise_gap, "gaps": noise_gaps}}
        state.summary |= {"images": count, "gap": gap, "gaps": gaps, "controls": controls}
        state.files[FILE] = partial(save_moments, seen.moments.moments)
