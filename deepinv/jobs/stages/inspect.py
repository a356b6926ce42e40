"""``task=inspect``: a folder's moments, its gap at each layer, and its drift from a reference."""

import math
from contextlib import closing, nullcontext
from statistics import fmean
from typing import Any

import torch

from deepinv.errors import UserError, error_context, oom_hint, setting
from deepinv.evaluation.drift import FolderDrift
from deepinv.evaluation.image_evaluator import ImageEvaluator, try_layers
from deepinv.events.job import Job, StepMetrics
from deepinv.images.datasets import Images, Subset, batches, fingerprint, read_batch
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.noise import noise_images
from deepinv.images.provenance import are_synthetic
from deepinv.jobs.stage import Stage, State
from deepinv.modules.copies import named_layers
from deepinv.options import InspectOptions
from deepinv.statistics.batches import Meter, Tally
from deepinv.statistics.drift import DriftMonitor, check_reference
from deepinv.statistics.layers import has_running_statistics, is_sample_norm, norm_layers
from deepinv.statistics.targets import FILE, Statistics

_MOST_REFERENCE = 4096  # images, or 16 windows. Each one's moments stay in memory.


class Inspect(Stage):
    """Streams the folder through the model, and saves the moments that it measures."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        model, context = state.original, state.context
        self._task = task = state.plan.task_as(InspectOptions)
        if task.data is None:
            raise UserError(f"task=inspect needs a folder of images as {setting('data')}")
        self._where = self._places()
        with error_context(setting("layers")):
            self._meter = Meter(model.network, per_sample=True, **self._where)
            per_sample = task.by_class or task.reference is not None
            try_layers(model, per_sample=per_sample, **self._where)
        self._reference: Images | None = None
        with context.world.sync_errors():
            self._data = data = read_images(
                "data", task.data, "t10k", model, context, labelled=task.by_class, streamed=True
            )
            self._gallery = gallery_as_seen(data, model, context.precision, are_synthetic(data))
            state.inputs["data"] = fingerprint(data)
            if task.reference is not None:
                reference = read_images(
                    "reference",
                    task.reference,
                    "t10k",
                    model,
                    context,
                    labelled=False,
                    streamed=True,
                )
                state.inputs["reference"] = fingerprint(reference)
                with error_context(setting("reference")):
                    check_reference(len(reference.labels), task.window)
                if len(data.labels) < task.window:
                    raise UserError(
                        f"{setting('window')}={task.window}, but {task.data} has only "
                        f"{len(data.labels)} images. Lower the window"
                    )
                self._reference = self._shuffled(reference, max(_MOST_REFERENCE, 16 * task.window))
                self._data = self._shuffled(data, len(data.labels)) if task.shuffle else data
        each = math.ceil(min(task.batch_size, len(data.labels)) / context.group.size)
        self._most = min(each, task.micro_batch or each)
        self.steps = math.ceil(len(data.labels) / task.batch_size)
        self.batch_size = len(data.labels) / self.steps

    def _places(self) -> dict[str, Any]:
        """The layers that the user names, or those of recorded targets, or the normalisations."""
        network, targets = self.state.original.network, Statistics.of(self.state.guidance.targets)
        usual = [
            k for k, v in named_layers(network) if has_running_statistics(v) or is_sample_norm(v)
        ]
        layers = self._task.layers or [*targets, *usual * (not targets.at)] or norm_layers(network)
        if not layers:
            raise UserError(
                "the model has no BatchNorm, LayerNorm or GroupNorm layer to measure at. Name "
                f"other layers in {setting('layers')}"
            )
        return {"layers": layers, "at": self._task.at or targets.at or "input", "targets": targets}

    def _shuffled(self, data: Images, most: int) -> Images:
        """Files are often sorted by class, and a window of one class is unlike the whole."""
        order = self.state.context.rng.at("windows").permutation(len(data.labels))
        return Subset(data, order[:most].tolist())

    def seconds(self) -> float:
        count = sum(len(one.labels) for one in (self._data, self._reference) if one is not None)
        return 1.5 * count * self.state.forward_seconds()

    def _evaluator(self) -> ImageEvaluator:
        state = self.state
        where: Any = self._where | {
            "most": self._most,
            "divergence": state.plan.statistics.divergence,
        }
        return ImageEvaluator(state.original, None, context=state.context, **where)

    def _drift(self, job: Job, reference: Images) -> FolderDrift:
        model, context, task = self.state.original, self.state.context, self._task
        job.say(f"measuring {len(reference.labels):,} reference images")
        monitor = DriftMonitor(
            model.network,
            (model.normalise(images) for images, _ in batches(reference, self._most, context)),
            task.window,
            task.false_alarms,
            layers=self._where["layers"],
            at=self._where["at"],
            view=self._where["targets"].views,
            **context.group.options,
        )
        self.state.cleanup.callback(monitor.close)
        return FolderDrift(monitor)

    def run(self, job: Job) -> None:
        state, context, size = self.state, self.state.context, self._task.batch_size
        seen, noise, count = self._evaluator(), self._evaluator(), len(self._data.labels)
        shard = context.group.shard(min(size, count))
        images = noise_images(state.original, context.rng.at("noise"), shard, context)
        with oom_hint(setting("micro_batch")):
            noise.add(images, torch.full([len(images)], -1))
            drift = None if self._reference is None else self._drift(job, self._reference)
        classes = Tally(self._meter, context.group) if self._task.by_class else None

        def metrics(_: bool) -> StepMetrics:
            gaps = seen.moments.gaps
            values = dict.fromkeys(("loss", "loss/statistics"), sum(gaps.values())) if gaps else {}
            values |= {f"gap/{name}": gap for name, gap in gaps.items()}
            values |= drift.latest if drift else {}
            return StepMetrics(values, self._gallery if job.done == self.steps else None)

        for name, part in {"assessment": seen, "drift": drift, "classes": classes}.items():
            if part is not None:
                job.track(name, part)
        with job.loop(), oom_hint(setting("micro_batch")), closing(self._meter):
            for step in range(job.done + 1, self.steps + 1):
                images, labels = read_batch(self._data, (step - 1) * size, size, context)
                watch = drift.watch(len(images)) if drift else nullcontext()
                with watch, self._meter if classes else nullcontext():
                    seen.add(images, labels)
                if classes and len(images):
                    classes.add(labels.tolist())
                job.step(step, metrics, log=bool(drift and drift.latest))
                job.safe_point(step, force=step == self.steps)

        if drift:
            state.summary |= drift.summary()
            state.lines["verdict"] = (
                f"{state.summary['verdict']}: {state.summary['verdict_reason']}"
            )
            if context.world.is_main:
                from deepinv.reporting import charts  # Matplotlib takes half a second to load

                state.charts["drift"] = charts.by_window(drift.scores, drift.monitor.threshold)
        gaps, noise_gaps = seen.moments.gaps, noise.moments.gaps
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
        moments = Statistics(seen.moments.moments, classes.total().classes if classes else None)
        state.files[FILE] = self._meter.described(moments).write
