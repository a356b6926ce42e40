"""Images for a compression that are synthesised: a replay pool, or a calibration set."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from deepinv.compression.image_providers import (
    ImageProvider,
    check_calibration_memory,
    check_memory,
)
from deepinv.compression.replay_pool import ReplayPool
from deepinv.events.job import Job
from deepinv.execution.context import Context
from deepinv.execution.rng import RngKey
from deepinv.execution.state import PerRank, State, rank_metrics
from deepinv.images.folders import to_uint8
from deepinv.images.gallery import Gallery
from deepinv.models.image_model import ImageModel
from deepinv.options import DistillOptions, InversionOptions, Recipe, Settings
from deepinv.synthesis.builder import build_optimizer
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.inversion import Inversion
from deepinv.synthesis.runner import SynthesisRunner


def pool_capacity(task: DistillOptions, recipe: Recipe) -> int:
    if task.fixed_images:
        return task.fixed_images
    return min(task.pool_size, math.ceil(task.steps / recipe.every) * recipe.batch_size)


class ReplayProvider(ImageProvider):
    """A replay pool that gains a batch every few steps, or all its images before the first."""

    def __init__(
        self,
        teacher: ImageModel,
        student: ImageModel,
        plan: Settings,
        context: Context,
        guidance: Guidance,
    ) -> None:
        task, recipe = plan.task_as(DistillOptions), plan.synthesis
        capacity = pool_capacity(task, recipe)
        # A GPU refuses at once, but the system would kill the job only as the pool fills.
        if context.world.device.type == "cpu":
            size = math.prod(teacher.input_size) * context.precision.dtype.itemsize
            key = "images" if task.fixed_images else "pool_size"
            check_memory(key, capacity, size, 1.0, "Lower it: each rank keeps them all")
        optimizer = build_optimizer(teacher, plan, context, replace(guidance, student=student))
        self.source = guidance.source(teacher)
        # The first rounds would otherwise hold only the first of many classes.
        order: list[int] = list(range(len(teacher.classes)))
        if len(order) > recipe.batch_size:
            order = context.rng.at("classes").permutation(len(order)).tolist()
        self._runner = SynthesisRunner(optimizer, order, recipe.steps)
        self._pool = ReplayPool(capacity, context.world.device)
        self._recipe, self._classes, self._total = recipe, teacher.classes, task.fixed_images
        self._group = context.group
        self._rounds = 0 if self._total else math.ceil(task.steps / recipe.every)
        # More than the pool holds would be overwritten before the student's first step.
        room = max(0, task.pool_size // recipe.batch_size - 1)
        self._head_start = min(room, int(task.head_start * self._rounds))
        self.made = self._due(task.steps) * recipe.batch_size
        self._metrics: dict[str, Tensor | float] = {}
        self._latest: list[Tensor] = []  # the bytes and labels of the last round

    def state_dict(self) -> State:
        return {
            "rounds": self._runner.batches,
            "synthesis": self._runner.optimizer.state_dict(),
            "pool": self._pool.state_dict(),
            "latest": self._latest,
            "figures": PerRank(self._metrics),
        }

    def load_state_dict(self, state: State) -> None:
        self._runner.batches, self._latest = state["rounds"], state["latest"]
        self._runner.optimizer.load_state_dict(state["synthesis"])
        self._pool.load_state_dict(state["pool"])
        self._metrics = rank_metrics(state["figures"], self._group)

    def _round(self, done: int) -> None:
        """One batch of synthesis, after ``done`` steps of the student."""
        size, runner = self._recipe.batch_size, self._runner
        span = range(runner.batches * size, (runner.batches + 1) * size)
        batch = runner.next_batch(span, self._job, inside=done + 1)
        self._metrics = {name: float(value) for name, value in runner.metrics.items()}
        self._latest = [to_uint8(batch.images), batch.labels]
        if runner.batches > self._recipe.warmup_rounds:
            self._pool.add(batch.images)

    def prepare(self, job: Job) -> None:
        self._job = job
        job.track("supply", self)
        rounds = range(self._runner.batches, self._due(0))
        with job.loop():
            for _ in job.progress("synthesising batches", rounds):
                self._round(0)
                job.safe_point(0, ends_step=False, force=self._total is not None)

    def _due(self, step: int) -> int:
        """The rounds that come before the student's ``step``."""
        recipe = self._recipe
        if self._total:
            return recipe.warmup_rounds + math.ceil(self._total / recipe.batch_size)
        return recipe.warmup_rounds + min(self._rounds, self._head_start + 1 + step // recipe.every)

    def refill(self, step: int) -> None:
        if self._runner.batches < self._due(step):
            self._round(step)

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return self._pool.sample(rng, shard)

    def metrics(self) -> dict[str, Tensor | float]:
        """Those of the last synthesis step."""
        return self._metrics | {"pool/images": len(self._pool)}

    def gallery(self) -> Gallery:
        gallery = Gallery(self._classes, is_synthetic=True)
        gallery.add(*self._latest)
        return gallery

    def close(self) -> None:
        self._runner.optimizer.close()


class CalibrationProvider(ImageProvider):
    """A fixed set of images, made in the job's first steps and kept as bytes."""

    def __init__(
        self,
        model: ImageModel,
        plan: Settings,
        context: Context,
        guidance: Guidance,
    ) -> None:
        task = plan.task_as(InversionOptions)
        check_calibration_memory(model, task.images)
        self._inversion = Inversion(model, plan, context, guidance)
        self._precision, self.steps = context.precision, self._inversion.steps
        self.source, self.batch_size = guidance.source(model), self._inversion.batch_size

    def prepare(self, job: Job) -> None:
        inversion = self._inversion
        inversion.run(job, lambda _, images, __: inversion.kept.append(to_uint8(images).cpu()))
        self._pixels = torch.cat(inversion.kept)

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return self._precision.from_uint8(self._pixels[rng.integers(shard, len(self._pixels))])

    def gaps(self) -> dict[str, dict[str, float]]:
        inversion = self._inversion
        return {
            "synthetic": inversion.synthetic.moments.gaps,
            "noise": inversion.noise.moments.gaps,
        }
