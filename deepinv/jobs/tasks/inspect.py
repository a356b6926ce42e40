"""``task=inspect``: a folder's moments, its gap at each layer, and its drift from a reference."""

import math
from contextlib import closing, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from deepinv.errors import UserError, error_context, oom_hint, setting
from deepinv.evaluation.drift import FolderDrift
from deepinv.evaluation.image_evaluator import ImageEvaluator, try_layers
from deepinv.execution.progress import Metrics
from deepinv.images.datasets import Images, Subset, batches, fingerprint, read_batch
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.noise import noise_images
from deepinv.images.provenance import are_synthetic
from deepinv.jobs import timing
from deepinv.jobs.folder_task import FolderTask
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.settings import Settings
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.modules.copies import named_layers
from deepinv.options import BatchSize, Count, Location
from deepinv.statistics.batches import Meter, Tally
from deepinv.statistics.drift import DriftMonitor, check_reference
from deepinv.statistics.layers import has_running_statistics, is_sample_norm, norm_layers
from deepinv.statistics.targets import FILE, Statistics

# The most reference images, unless they are fewer than these windows. Each one's moments are kept.
_MOST_REFERENCE = 4096
_REFERENCE_WINDOWS = 16
_MEASURING_COST = 1.5  # a pass that takes moments, in plain forward passes


class Inspect(FolderTask):
    """Feature statistics of real images."""

    batch_size: BatchSize = 64  # over all ranks
    micro_batch: Count | None = None  # the most images that a rank passes through the model at once
    layers: list[str] | None = None  # names or globs. By default the normalisation layers
    at: Literal["input", "output"] | None = None  # by default that of the targets, or the input
    by_class: bool = False  # also save the moments of each class folder
    reference: Location | None = None  # a folder of trusted images, for a verdict on drift
    window: Count = 64  # the images in one test for drift
    false_alarms: Annotated[float, Field(ge=1e-4, lt=1)] = 0.01  # their most, as a share
    shuffle: bool = True  # false fills the windows in the order of the files' names

    shared_keys = (
        "statistics.targets",
        "statistics.any_model",
        "statistics.divergence",
        "eval.data",
    )

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        networks.load_model()
        networks.check_runs_in_pytorch()

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"inspect": InspectStage}

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused = super().unused_keys(plan)
        if self.reference is None:
            drift_keys = ["task.window", "task.false_alarms", "task.shuffle"]
            unused |= dict.fromkeys(drift_keys, f"{setting('reference')}=null")
        return unused


class InspectStage(Stage):
    """Streams the folder through the model, and saves the moments that it measures."""

    task: Inspect

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        task, model, context = self.task, setup.original, self.context
        self.image_source = str(task.folder)
        self._places = self._layers_to_measure()
        with error_context(setting("layers")):
            self._meter = Meter(model.network, per_sample=True, **self._places)
            per_sample = task.by_class or task.reference is not None
            try_layers(model, per_sample=per_sample, **self._places)
        self.inputs: dict[str, list[torch.Tensor]] = {}
        self.folders: dict[str, Path] = {}
        with context.world.sync_errors():
            self._data = data = self._read("data", task.folder, labelled=task.by_class)
            self._gallery = gallery_as_seen(data, model, context.precision, are_synthetic(data))
            self._reference = self._reference_images()
        count = len(data.labels)
        if self._reference is not None and task.shuffle:
            self._data = self._shuffled(data, count)
        on_each_rank = math.ceil(min(task.batch_size, count) / context.group.size)
        self._pass_size = min(on_each_rank, task.micro_batch or on_each_rank)
        self.steps = math.ceil(count / task.batch_size)

    def _layers_to_measure(self) -> dict[str, Any]:
        """The layers that the user names, or those of recorded targets, or the normalisations."""
        network, targets = self.setup.original.network, Statistics.of(self.setup.guidance.targets)
        layers = self.task.layers or list(targets)
        if not self.task.layers and not targets.at:
            layers += [
                name
                for name, layer in named_layers(network)
                if has_running_statistics(layer) or is_sample_norm(layer)
            ]
        layers = layers or norm_layers(network)
        if not layers:
            raise UserError(
                "the model has no BatchNorm, LayerNorm or GroupNorm layer to measure at. Name "
                f"other layers in {setting('layers')}"
            )
        return {"layers": layers, "at": self.task.at or targets.at or "input", "targets": targets}

    def _read(self, argument: str, folder: Path, *, labelled: bool) -> Images:
        model, context = self.setup.original, self.context
        data = read_images(
            argument, folder, "t10k", model, context, labelled=labelled, streamed=True
        )
        self.inputs[argument], self.folders[f"task.{argument}"] = fingerprint(data), folder
        return data

    def _reference_images(self) -> Images | None:
        task, count = self.task, len(self._data.labels)
        if task.reference is None:
            return None
        reference = self._read("reference", task.reference, labelled=False)
        with error_context(setting("reference")):
            check_reference(len(reference.labels), task.window)
        if count < task.window:
            raise UserError(
                f"{setting('window')}={task.window}, but {task.data} has only {count} images. "
                "Lower the window"
            )
        return self._shuffled(reference, max(_MOST_REFERENCE, _REFERENCE_WINDOWS * task.window))

    def _shuffled(self, data: Images, count: int) -> Images:
        """Files are often sorted by class, and a window of one class is unlike the whole."""
        order = self.context.rng.at("windows").permutation(len(data.labels))
        return Subset(data, order[:count].tolist())

    def seconds(self) -> float:
        count = len(self._data.labels) + (len(self._reference.labels) if self._reference else 0)
        forward = timing.forward_seconds(self.setup.original, self.context)
        return _MEASURING_COST * count * forward / self.context.group.size

    def _evaluator(self) -> ImageEvaluator:
        return ImageEvaluator(
            self.setup.original,
            verifier=None,
            context=self.context,
            batch_size=self._pass_size,
            divergence=self.plan.statistics.divergence,
            **self._places,
        )

    def _noise(self) -> ImageEvaluator:
        """One batch of it, as a control."""
        context, evaluator = self.context, self._evaluator()
        shard = context.group.shard(min(self.task.batch_size, len(self._data.labels)))
        images = noise_images(self.setup.original, context.rng.at("noise"), shard, context)
        evaluator.add(images, torch.full([len(images)], -1))
        return evaluator

    def _drift(self, reference: Images, job: Job) -> FolderDrift:
        model, context = self.setup.original, self.context
        job.say(f"measuring {len(reference.labels):,} reference images")
        monitor = DriftMonitor(
            model.network,
            (model.normalise(images) for images, _ in batches(reference, self._pass_size, context)),
            self.task.window,
            self.task.false_alarms,
            layers=self._places["layers"],
            at=self._places["at"],
            view=self._places["targets"].views,
            **context.group.options,
        )
        self.setup.cleanup.callback(monitor.close)
        return FolderDrift(monitor)

    def _stream(
        self, evaluator: ImageEvaluator, drift: FolderDrift | None, classes: Tally | None, job: Job
    ) -> None:
        def metrics() -> Metrics:
            gaps = evaluator.moments.gaps
            values = {f"gap/{name}": gap for name, gap in gaps.items()}
            if gaps:
                values = {
                    "loss": sum(gaps.values()),
                    "loss/statistics": sum(gaps.values()),
                    **values,
                }
            return values | drift.latest if drift else values

        for name, part in {"assessment": evaluator, "drift": drift, "classes": classes}.items():
            if part is not None:
                job.track(name, part)
        batch_size = self.task.batch_size
        with job.loop(), closing(self._meter):
            for step in range(job.record.done, self.steps):
                images, labels = read_batch(self._data, step * batch_size, batch_size, self.context)
                watch = drift.watch(len(images)) if drift else nullcontext()
                with watch, self._meter if classes else nullcontext():
                    evaluator.add(images, labels)
                if classes and len(images):
                    classes.add(labels.tolist())
                is_last = step + 1 == self.steps
                if is_last:
                    job.show(self._gallery)
                job.step({}, metrics, images=len(images), log=bool(drift and drift.latest))
                if is_last:
                    job.safe_point(force=True)

    def _drift_result(self, drift: FolderDrift) -> StageResult:
        summary, pictures = drift.summary(), {}
        if self.context.world.is_main:
            from deepinv.reporting import charts  # Matplotlib takes half a second to load

            pictures["drift"] = charts.by_window(drift.scores, drift.monitor.threshold)
        line = f"{summary['verdict']}: {summary['verdict_reason']}"
        return StageResult(summary=summary, lines={"verdict": line}, charts=pictures)

    def _gap_result(self, gaps: dict[str, float], noise_gaps: dict[str, float]) -> StageResult:
        if not gaps:  # its layers remember no statistics
            unmeasured: dict[str, Any] = {"gap": None, "gaps": {}}
            return StageResult(summary=unmeasured | {"controls": {"noise": unmeasured}})
        gap, noise_gap = fmean(gaps.values()), fmean(noise_gaps.values())
        first, widest = next(iter(gaps)), sorted(gaps, key=gaps.__getitem__, reverse=True)[:3]
        controls = {"noise": {"gap": noise_gap, "gaps": noise_gaps}}
        return StageResult(
            summary={"gap": gap, "gaps": gaps, "controls": controls},
            lines={
                "gap": f"{gap:.3f} on average (control: noise {noise_gap:.3f})",
                "first": f"{first} {gaps[first]:.3f}",
                "widest": ", ".join(f"{name} {gaps[name]:.3f}" for name in widest),
            },
            gaps={"images": gaps, "noise": noise_gaps},
        )

    def run(self, job: Job) -> StageResult:
        evaluator, count = self._evaluator(), len(self._data.labels)
        classes = Tally(self._meter, self.context.group) if self.task.by_class else None
        with oom_hint(setting("micro_batch")):
            noise = self._noise()
            drift = None if self._reference is None else self._drift(self._reference, job)
            self._stream(evaluator, drift, classes, job)
        moments = Statistics(
            evaluator.moments.moments, classes.total().classes if classes else None
        )
        measured = StageResult(
            summary={"images": count},
            lines={
                "images": f"{count:,} in {self.task.data}",
                "moments": f"of {len(moments)} layers, for {setting('statistics_targets')}",
            },
            files={FILE: self._meter.described(moments).write},
        )
        result = self._drift_result(drift).followed_by(measured) if drift else measured
        return result.followed_by(self._gap_result(evaluator.moments.gaps, noise.moments.gaps))
