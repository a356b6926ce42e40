"""The images that a compression learns from or calibrates on, and those that it is scored on."""

import math
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from deepinv.compression.baselines import real_control, without_learned_images
from deepinv.compression.image_providers import (
    FixedImages,
    ImageProvider,
    NoiseImages,
    TrainingImages,
    check_memory,
    checked_tensor,
    unlabelled,
)
from deepinv.compression.pool_schedule import PoolSchedule
from deepinv.compression.replay_pool import ReplayPool
from deepinv.errors import UserError, setting, warn
from deepinv.images import datasets
from deepinv.images.folders import ImageFolder
from deepinv.images.loading import read_eval_images, read_images
from deepinv.images.provenance import are_synthetic, had_measured_targets, runs_behind
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.jobs.trial import Trial
from deepinv.modules.copies import faithful_copy
from deepinv.reporting.report import Gaps
from deepinv.synthesis.builder import build_synthesis
from deepinv.synthesis.image_sets import Inversion, KeptImages, synthesise

_MEASURED_FOLDER = "a folder made with moments measured on images"


class Images(Stage):
    """Fills ``state.images``, and ``state.models`` with what the compression starts from."""

    task_type = CompressionTask
    task: CompressionTask

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        self.inputs: dict[str, list[Tensor]] = {}
        self.folders: dict[str, Path] = {}
        self._gaps: Gaps = {}
        self._had_measured_targets = False
        start = setup.networks[self.task.starts_from]
        state.models["module"] = faithful_copy(start) if self._may_be_changed() else start
        state.keeps_tail = "quantize" in self.task.stages
        state.trial = state.trial or Trial(self.task, self.plan, setup.probes)
        with self.context.world.sync_errors():
            state.eval_images = read_eval_images(self.plan.eval.data, setup.original, self.context)
        self._own = self._own_images()
        self.image_source, self._make_provider = self._choose_source()
        if self._own is not None:
            self.image_source += f", and {len(self._own.data.labels):,} of your own"

    def _may_be_changed(self) -> bool:
        """Whether training, or a stage of the user's, may change the module. No file can be."""
        has_own_stage = any(entry not in self.task.stage_names() for entry in self.task.stages)
        is_file = self.plan.model.source == "onnx"
        return self.task.training() is not None or (has_own_stage and not is_file)

    def _fixed(self, data: datasets.Images, argument: str) -> FixedImages:
        """A provider of the images that the user gave as ``argument``. A resume checks them."""
        self.inputs[argument] = datasets.fingerprint(data)
        with self.context.world.sync_errors():
            return FixedImages(
                data, self.setup.original, self.context, is_synthetic=are_synthetic(data)
            )

    def _read(self, argument: str, folder: Path) -> datasets.Images:
        with self.context.world.sync_errors():
            return read_images(
                argument, folder, "train", self.setup.original, self.context, labelled=False
            )

    def _own_images(self) -> FixedImages | None:
        """The user's few unlabelled images, which are then no longer scored."""
        task = self.task
        data: datasets.Images | None = None
        if self.setup.own_images is not None:
            data = checked_tensor("own_images", self.setup.own_images, self.setup.original)
        elif task.own_images is not None:
            data = self._read("own_images", task.own_images)
            self.folders["task.own_images"] = task.own_images
        if data is None:
            return None
        if task.control != "none":
            raise UserError(
                f"{setting('control')}={task.control} uses no other images, so drop "
                f"{setting('own_images')}"
            )
        self._keep_from_scoring(data, "own_images")
        return self._fixed(data, "own_images")

    def _keep_from_scoring(self, data: datasets.Images, argument: str) -> None:
        if self.state.eval_images is not None:
            has_metric = self.plan.eval.metric is not None
            self.state.eval_images = without_learned_images(
                self.state.eval_images, data, argument, self.context, has_metric=has_metric
            )

    def _choose_source(self) -> tuple[str, Callable[[Job], ImageProvider]]:
        """Where the images come from, in words, and a function that makes them."""
        model, guidance = self.setup.original, self.setup.guidance
        if self.task.control != "none" or not self.plan.synthesis.is_optimised:
            description, provider = self._existing_images()
            return description, lambda _: provider
        schedule = self.task.pool_schedule(self.plan)
        if schedule is not None:
            return guidance.described(), self._prepare_pool(schedule)
        count = self.task.synthesis_settings(self.plan).images
        bytes_each = 2 * math.prod(model.input_size)  # once in its group, once in the joined set
        remedy = "A few hundred are enough to calibrate on"
        check_memory("images", count, bytes_each, share=0.5, remedy=remedy)
        if self.plan.synthesis.source == "drawn":
            return guidance.described(is_drawn=True), self._draw_images
        return guidance.described(), self._prepare_inversion()

    def _existing_images(self) -> tuple[str, ImageProvider]:
        model, context, control = self.setup.original, self.context, self.task.control
        if control == "noise":
            return "white noise", NoiseImages(model, context)
        if control == "pink":
            return "1/f noise", NoiseImages(model, context, is_pink=True)
        if control == "real":
            real_images = self.setup.real_images or self._real_images()
            return "real images", self._fixed(real_images, "data")
        if self.setup.images is not None:
            data = checked_tensor("images", self.setup.images, model)
            if self.task.training() is not None:  # a student could learn them by heart
                self._keep_from_scoring(data, "images")
            return "tensor", FixedImages(data, model, context, is_synthetic=False)
        return self._folder()

    def _real_images(self) -> datasets.Images:
        """The images in ``task.data``, which are then no longer scored."""
        folder = self.task.data
        control = real_control(
            self.setup.original,
            self.context,
            folder=folder,
            eval_folder=None,
            eval_images=self.state.eval_images,
            count=self.task.image_count(),
        )
        assert control is not None and folder is not None
        self.state.eval_images = control.unseen
        self.folders["task.data"] = folder
        return control.images

    def _folder(self) -> tuple[str, ImageProvider]:
        folder, key = self.plan.synthesis.data, setting("synthesis_data")
        if folder is None:
            raise UserError(
                f"{setting('synthesis')}=folder needs the run folder of an inversion as {key}"
            )
        data = self._read("synthesis_data", folder)
        self.folders["synthesis.data"] = folder
        with self.context.world.sync_errors():
            runs = runs_behind(data.paths) if isinstance(data, ImageFolder) else {None}
            self._had_measured_targets = any(had_measured_targets(run) for run in runs if run)
        if None in runs:  # some images come from no run
            warn(
                f"{key}={folder} is not a run folder. The result is data-free only if its "
                "images are synthetic"
            )
            if self.task.training() is not None:
                self._keep_from_scoring(data, "synthesis_data")
        description = _MEASURED_FOLDER if self._had_measured_targets else "folder"
        return description, self._fixed(data, "synthesis_data")

    def _prepare_pool(self, schedule: PoolSchedule) -> Callable[[Job], ImageProvider]:
        """Build the replay pool, and return the function that starts to fill it."""
        model, context, training = self.setup.original, self.context, self.task.training()
        assert training is not None
        # On a GPU, too large a pool fails at once. On a CPU, the job would be killed as it fills.
        if context.world.device.type == "cpu":
            holders = context.group.size if schedule.is_sharded else 1
            key = "pool_size" if self.task.image_count() is None else "images"
            bytes_each = math.prod(model.input_size) / holders
            check_memory(key, schedule.capacity, bytes_each, share=1.0, remedy="Lower it")
        settings, student = self.task.synthesis_settings(self.plan), self.state.models["module"]
        synthesis = build_synthesis(settings, self.setup.guidance, context, student)
        self.setup.cleanup.callback(synthesis.close)
        pool = ReplayPool(
            synthesis, schedule, context, batch_size=training.batch_size, classes=model.classes
        )

        def start_pool(job: Job) -> ReplayPool:
            pool.start(job.uncounted())
            return pool

        return start_pool

    def _draw_images(self, job: Job) -> ImageProvider:
        settings, guidance = self.task.synthesis_settings(self.plan), self.setup.guidance
        pixels = synthesise("own", settings, guidance, self.context, job.uncounted("drawn"))
        return FixedImages(
            unlabelled(pixels),
            guidance.model,
            self.context,
            is_synthetic=True,
            without_replacement=True,
        )

    def _prepare_inversion(self) -> Callable[[Job], ImageProvider]:
        """Build the synthesis of a calibration set, and return the function that runs it.

        Its steps are the job's first.
        """
        model, settings = self.setup.original, self.task.synthesis_settings(self.plan)
        inversion = Inversion(
            settings,
            self.setup.guidance,
            self.context,
            eval_batch_size=self.plan.eval.batch_size,
            student=self.setup.networks.get("student"),
        )
        self.steps = inversion.steps

        def run_inversion(job: Job) -> FixedImages:
            kept = KeptImages(inversion.synthesis)
            job.track("calibration images", kept)
            gallery = job.synthetic_gallery(model.classes)
            inversion.run(job, gallery, kept.add)
            self._gaps = inversion.gaps()
            return FixedImages(unlabelled(kept.pixels()), model, self.context, is_synthetic=True)

        return run_inversion

    def seconds(self) -> float:
        if self.task.control != "none" or not self.plan.synthesis.is_optimised:
            return 0.0
        settings = self.task.synthesis_settings(self.plan)
        student = self.setup.networks.get("student")
        return timing.synthesis_seconds(settings, self.setup.guidance, self.context, student)

    def run(self, job: Job) -> StageResult:
        self.state.images = TrainingImages(self._make_provider(job), self._own)
        control = self.task.control
        summary: dict[str, object] = {"image_source": self.image_source, "control": control}
        if self._own is not None:
            summary["own_images"] = len(self._own.data.labels)
        line = f"from {self.image_source}" + ("" if control == "none" else " (a control)")
        return StageResult(
            summary=summary,
            lines={"images": line},
            gaps=self._gaps,
            had_measured_targets=self._had_measured_targets,
        )
