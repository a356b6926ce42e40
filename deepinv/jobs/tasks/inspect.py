"""``task=inspect``: the moments of real images, their gap at each layer, and their drift."""

import math
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from pydantic import Field, StrictBool

from deepinv.errors import UserError, error_context, oom_hint, setting, warn
from deepinv.evaluation.drift import FolderDrift
from deepinv.evaluation.image_evaluator import ImageEvaluator, try_layers
from deepinv.evaluation.sampled_drift import SampledDrift
from deepinv.images.gallery import Gallery, gallery_as_seen
from deepinv.images.idx import LabelledImages, has_idx_files
from deepinv.images.inbox_stream import InboxStream
from deepinv.images.loading import check_channels, read_images
from deepinv.images.noise import noise_images
from deepinv.images.provenance import are_synthetic
from deepinv.images.shard_stream import ShardStream
from deepinv.images.shards import find_shards
from deepinv.images.streams import FolderStream, ImageStream, evenly_spaced
from deepinv.images.unreadable import UnreadableFiles
from deepinv.jobs import timing
from deepinv.jobs.drift_reference import (
    ImageReference,
    SavedReference,
    is_saved_monitor,
    readable_fingerprint,
    sample_size,
    shuffled,
)
from deepinv.jobs.folder_task import FolderTask
from deepinv.jobs.following import Follower
from deepinv.jobs.inspection import Inspection
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.settings import Settings
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models.feeding import preprocessing_of
from deepinv.modules.copies import named_layers
from deepinv.options import BatchSize, Count, Location, Share
from deepinv.statistics.batches import Meter, Tally
from deepinv.statistics.layers import has_running_statistics, is_sample_norm, norm_layers
from deepinv.statistics.targets import Statistics

if TYPE_CHECKING:
    from deepinv.reporting.prometheus import MetricsServer

Port = Annotated[int, Field(strict=True, ge=0, le=65535)]

_MEASURING_COST = 1.5  # a pass that takes moments, in plain forward passes
_GALLERY_IMAGES = 24
_EXIT_DRIFTED = 3


class Inspect(FolderTask):
    """Feature statistics of real images."""

    data: Location | None = None  # a folder of images or of tar shards, or a pattern of shards
    follow: StrictBool = False  # go on with the image files that arrive, until stopped
    batch_size: BatchSize = 64  # over all ranks
    micro_batch: Count | None = None  # the most images that a rank passes through the model at once
    max_unreadable: Share = 0.05  # the share of files that may be skipped before the job stops
    layers: list[str] | None = None  # names or globs. By default the normalisation layers
    at: Literal["input", "output"] | None = None  # by default that of the targets, or the input
    by_class: bool = False  # also save the moments of each class
    reference: Location | None = None  # trusted images or a saved monitor, for a verdict on drift
    window: Count = 64  # the images in one test for drift
    false_alarms: Annotated[float, Field(ge=1e-4, lt=1)] = 0.01  # their most, as a share
    shuffle: bool = True  # false fills the windows in the order of the files
    exit_on_drift: StrictBool = False  # exit with 3 if the verdict is drifted
    metrics_port: Port | None = None  # serve /metrics for Prometheus here. 0 takes any free port
    metrics_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"  # 0.0.0.0 is every interface

    needs_right_preprocessing = False  # measuring what a wrong one does is among its uses
    shared_keys = (
        "statistics.targets",
        "statistics.any_model",
        "statistics.divergence",
        "eval.data",
    )
    free_keys = (
        "task.max_unreadable",
        "task.exit_on_drift",
        "task.metrics_port",
        "task.metrics_host",
    )

    def checked(self, request: Settings) -> Settings:
        request = super().checked(request)
        if self.follow and self.updated_from(request).data is None:
            raise UserError(f"{setting('follow')} needs the folder to follow as {setting('data')}")
        if self.follow and self.by_class:
            raise UserError(
                f"{setting('by_class')} needs all class folders from the start, so it cannot go "
                f"with {setting('follow')}"
            )
        if self.exit_on_drift and self.reference is None:
            raise UserError(f"{setting('exit_on_drift')} needs a {setting('reference')}")
        return request

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        networks.load_model()
        networks.check_runs_in_pytorch()

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"inspect": FollowStage if self.follow else InspectStage}

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused = super().unused_keys(plan)
        monitor_keys = ["task.window", "task.false_alarms"]
        if self.reference is None:
            unused |= dict.fromkeys([*monitor_keys, "task.shuffle"], f"{setting('reference')}=null")
        elif is_saved_monitor(self.reference):
            unused |= dict.fromkeys(monitor_keys, f"a saved monitor as {setting('reference')}")
        if self.follow:
            unused["task.shuffle"] = f"{setting('follow')}=true"
        if self.metrics_port is None:
            unused["task.metrics_host"] = f"{setting('metrics_port')}=null"
        return unused

    def exit_status(self, summary: Mapping[str, Any]) -> int:
        has_drifted = summary.get("verdict") == "drifted"
        return _EXIT_DRIFTED if self.exit_on_drift and has_drifted else 0


class InspectStage(Stage):
    """Streams a folder or shards through the model, and saves the moments that it measures."""

    task: Inspect

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        task, model, context = self.task, setup.original, self.context
        self.image_source = str(task.folder)
        self.inputs: dict[str, list[torch.Tensor]] = {}
        self.folders: dict[str, Path] = {}
        self._layer_options = self._choose_layer_options()
        with error_context(setting("layers")):
            self._meter = Meter(model.network, per_sample=True, **self._layer_options)
            learns_monitor = task.reference is not None and not is_saved_monitor(task.reference)
            try_layers(model, per_sample=task.by_class or learns_monitor, **self._layer_options)
        self._skipped_references = UnreadableFiles("reference", task.max_unreadable)
        self._gallery: Gallery | None = None
        self._batch_size = task.batch_size
        with context.world.sync_errors():
            self._reference = self._open_reference()
        self._stream = self._open_data(UnreadableFiles("data", task.max_unreadable))
        with context.world.sync_errors():
            self._server = self._start_server()
        on_each_rank = math.ceil(self._batch_size / context.group.size)
        self._pass_size = min(on_each_rank, task.micro_batch or on_each_rank)
        self.steps = self._stream.steps or 0
        self.is_open_ended = self._stream.steps is None

    def _choose_layer_options(self) -> dict[str, Any]:
        """The keywords ``layers``, ``at`` and ``targets``, for everything that takes moments.

        The layers are those that the user names, or those of the targets, or the normalisations.
        """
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

    def _open_reference(self) -> SavedReference | ImageReference | None:
        task, layer_options = self.task, self._layer_options
        reference: SavedReference | ImageReference
        if task.reference is None:
            return None
        if is_saved_monitor(task.reference):
            reference = SavedReference(task.reference, self.setup)
        else:
            reference = ImageReference(
                task.reference,
                self.setup,
                self._skipped_references,
                task.window,
                false_alarms=task.false_alarms,
                layers=layer_options["layers"],
                at=layer_options["at"],
                view=layer_options["targets"].views,
            )
            self.folders["task.reference"] = task.reference
        self.inputs["reference"] = reference.fingerprint
        return reference

    def _open_data(self, unreadable: UnreadableFiles) -> ImageStream:
        with self.context.world.sync_errors(), error_context(setting("data")):
            shards = find_shards(self.task.folder)
        if shards:
            return self._open_shards(shards, unreadable)
        with self.context.world.sync_errors():
            return self._open_folder(unreadable)

    def _open_shards(self, shards: list[Path], unreadable: UnreadableFiles) -> ImageStream:
        task, model, context = self.task, self.setup.original, self.context
        check_channels(model.input_size)
        if len(shards) < context.group.size:
            warn(f"each rank reads whole shards, so only {len(shards)} of them will have work")
        stream = ShardStream(
            shards, model, task.batch_size, unreadable, context, labelled=task.by_class
        )
        self.inputs["data"] = stream.fingerprint()
        return stream

    def _open_folder(self, unreadable: UnreadableFiles) -> ImageStream:
        task, model, context = self.task, self.setup.original, self.context
        data = read_images(
            "data", task.folder, "t10k", model, context, labelled=task.by_class, streamed=True
        )
        count = len(data.labels)
        self._check_fills_a_window(count)
        self.inputs["data"] = readable_fingerprint(data)
        self.folders["task.data"] = task.folder
        shown = evenly_spaced(data, _GALLERY_IMAGES)
        if shown.names:
            pictures = LabelledImages(shown.pixels, shown.labels)
            self._gallery = gallery_as_seen(pictures, model, context.precision, are_synthetic(data))
        if self._reference is not None and task.shuffle:
            data = shuffled(data, count, self.setup)
        self._batch_size = min(task.batch_size, count)
        return FolderStream(data, task.folder, task.batch_size, unreadable, context)

    def _check_fills_a_window(self, count: int) -> None:
        if self._reference is None or count >= self._reference.window:
            return
        window = self._reference.window
        if isinstance(self._reference, SavedReference):
            subject, advice = f"the monitor's window is {window}", "Give more"
        else:
            subject, advice = f"{setting('window')}={window}", "Lower the window"
        raise UserError(f"{subject}, but {self.task.data} has only {count} images. {advice}")

    def _start_server(self) -> "MetricsServer | None":
        if self.task.metrics_port is None or self.plan.dry_run or not self.context.world.is_main:
            return None
        from deepinv.reporting.prometheus import MetricsServer  # few jobs need that library

        server = MetricsServer(self.task.metrics_host, self.task.metrics_port)
        self.setup.cleanup.callback(server.close)
        return server

    def seconds(self) -> float:
        stream, ranks = self._stream, self.context.group.size
        count = self._reference.images / ranks if self._reference else 0.0
        if isinstance(stream, FolderStream):
            count += len(stream.data.labels) / ranks
        elif isinstance(stream, ShardStream):
            count += stream.estimated_local_images()
        return _MEASURING_COST * count * timing.forward_seconds(self.setup.original, self.context)

    def before_work(self, job: Job) -> None:
        if self._server is not None:
            job.say(f"metrics at {self._server.url}")

    def _evaluator(self) -> ImageEvaluator:
        return ImageEvaluator(
            self.setup.original,
            verifier=None,
            context=self.context,
            batch_size=self._pass_size,
            divergence=self.plan.statistics.divergence,
            **self._layer_options,
        )

    def _noise_gaps(self) -> dict[str, float]:
        """The gap at each layer for one batch of noise, as a control."""
        context, evaluator = self.context, self._evaluator()
        shard = context.group.shard(self._batch_size)
        images = noise_images(self.setup.original, context.rng.at("noise"), shard, context)
        evaluator.add(images, torch.full([len(images)], -1))
        return evaluator.moments.gaps

    def _drift(self, job: Job) -> FolderDrift | None:
        if self._reference is None:
            return None
        monitor = self._reference.monitor(self._pass_size, job.say)
        self.setup.cleanup.callback(monitor.close)
        if self.task.shuffle and isinstance(self._stream, ShardStream):
            size = sample_size(monitor.window)
            return SampledDrift(monitor, size, self.plan.seed, self.context.world.host_group)
        return FolderDrift(monitor, is_endless=self.task.follow)

    def _update_server(self, inspection: Inspection, backlog: int = 0) -> None:
        if self._server is not None:
            self._server.update(
                images=self._stream.images,
                unreadable=len(self._stream.unreadable),
                backlog=backlog,
                gaps=inspection.gaps,
                drift=inspection.drift,
            )

    def _measure(self, inspection: Inspection, job: Job) -> None:
        with job.loop(), closing(self._stream.batches(job.record.done)) as batches:
            for batch in batches:
                has_reports = bool(inspection.add(batch))
                if job.record.done + 1 == self.steps:
                    job.show(self._gallery)
                metrics = partial(inspection.metrics, with_drift=has_reports)
                job.step({}, metrics, images=len(batch.names), log=has_reports)
                self._update_server(inspection)
            job.safe_point(force=True)
        self._check_fills_a_window(self._stream.images)
        if inspection.drift is not None:
            inspection.drift.finish()

    def run(self, job: Job) -> StageResult:
        with oom_hint(setting("micro_batch")), closing(self._meter):
            noise_gaps = self._noise_gaps()
            inspection = Inspection(
                stream=self._stream,
                evaluator=self._evaluator(),
                meter=self._meter,
                preprocessing=preprocessing_of(self.setup.original),
                drift=self._drift(job),
                classes=Tally(self._meter, self.context.group) if self.task.by_class else None,
                skipped_references=self._skipped_references,
            )
            inspection.track(job)
            self._measure(inspection, job)
        return inspection.result(str(self.task.data), noise_gaps, draw=self.context.world.is_main)


class FollowStage(InspectStage):
    """Inspects the files that arrive in a folder. That folder may change before a resume."""

    _stream: InboxStream

    def _open_data(self, unreadable: UnreadableFiles) -> ImageStream:
        task, model = self.task, self.setup.original
        check_channels(model.input_size)
        with self.context.world.sync_errors():
            if not task.folder.is_dir() or has_idx_files(task.folder):
                raise UserError(
                    f"{setting('follow')} needs a folder for image files as {setting('data')}, "
                    f"and {task.folder} is none"
                )
        return InboxStream(task.folder, model, task.batch_size, unreadable, self.context)

    def seconds(self) -> float:
        return math.inf

    def _measure(self, inspection: Inspection, job: Job) -> None:
        def update_server() -> None:
            self._update_server(inspection, self._stream.inbox.backlog)

        job.say(f"following {self.task.folder}")
        follower = Follower(inspection, self._stream, job, on_saved=update_server)
        follower.run(until_drift=self.task.exit_on_drift)
