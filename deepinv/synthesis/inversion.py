"""A fixed number of synthetic images, measured as they are made."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from torch import Tensor

from deepinv.distributed.group import even_batches
from deepinv.errors import UserError, setting, warn
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.events.job import Job, StepMetrics
from deepinv.execution.context import Context
from deepinv.execution.state import Blob, State, Stateful
from deepinv.images.folders import to_uint8
from deepinv.images.gallery import Gallery
from deepinv.images.noise import noise_images
from deepinv.models.class_names import class_index
from deepinv.models.image_model import ImageModel
from deepinv.options import InversionOptions, Settings
from deepinv.synthesis.builder import build_optimizer
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_optimizer import SyntheticBatch
from deepinv.synthesis.runner import SynthesisRunner

_FEWEST_ON_A_GPU = 16


def _class_order(task: InversionOptions, classes: Sequence[str], context: Context) -> list[int]:
    if task.classes is not None:
        if classes == ("",):
            raise UserError(f"{setting('classes')} is set, but the model's output has no classes")
        return [class_index(one, classes) for one in task.classes]
    return context.rng.at("classes").permutation(len(classes)).tolist()


def warn_of_idle_gpus(task: InversionOptions, context: Context) -> None:
    ranks = context.group.size
    fewest = min(map(len, even_batches(task.images, task.batch_size))) // ranks
    if context.world.device.type == "cuda" and fewest < _FEWEST_ON_A_GPU:
        warn(
            f"{setting('batch_size')}={task.batch_size} and {setting('images')}={task.images} "
            f"leave a GPU with {fewest} image(s), too few to keep it busy. Raise both to "
            f"{_FEWEST_ON_A_GPU * ranks} or more"
        )


class Inversion:
    """The synthesis of ``task.images`` images, whose steps are the job's first ``steps``.

    ``synthetic`` measures the images as bytes, and ``noise`` one batch of noise. Batches that the
    caller adds to ``kept`` are part of the state. Every rank must make one.
    """

    def __init__(
        self,
        model: ImageModel,
        plan: Settings,
        context: Context,
        guidance: Guidance,
        verifier: ImageModel | None = None,
    ) -> None:
        task = plan.task_as(InversionOptions)
        if not plan.synthesis.is_optimised:
            raise UserError(
                f"{setting('synthesis')}={plan.synthesis.source} makes no images, and this job "
                "needs new ones"
            )
        order = _class_order(task, model.classes, context)
        if guidance.basis(model) is None:
            raise UserError(
                "the model has neither BatchNorm statistics nor classes, so nothing shapes its "
                f"images. Borrow another network's statistics with {setting('prior')}=, or give "
                f"measured ones as {setting('statistics_targets')}"
            )
        optimizer = build_optimizer(model, plan, context, guidance)
        self._runner = SynthesisRunner(optimizer, order, task.steps)
        self._spans = even_batches(task.images, task.batch_size)
        self._model, self._context, self._task = model, context, task
        self.steps = task.steps * len(self._spans)
        self.batch_size = task.images / len(self._spans)
        shard = context.group.shard_sizes(task.batch_size)[0]
        self.most = min(plan.eval.batch_size, optimizer.loss_fn.micro_batch or shard)
        self.evaluator = partial(
            ImageEvaluator,
            guidance.guided(model),
            verifier,
            guidance.targets,
            context,
            most=self.most,
        )
        self.synthetic, self.noise = self.evaluator(), self.evaluator()
        self._parts: dict[str, Stateful] = {
            "synthesis": optimizer,
            "ours": self.synthetic,
            "noise": self.noise,
        }
        self.kept: list[Tensor] = []

    def state_dict(self) -> State:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        kept = [Blob(f"images-{i}", one.clone) for i, one in enumerate(self.kept)]
        return {"batches": self._runner.batches, "kept": kept, **parts}

    def load_state_dict(self, state: State) -> None:
        self._runner.batches, self.kept = state["batches"], [one.read() for one in state["kept"]]
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def run(self, job: Job, store: Callable[[range, Tensor, Tensor], None]) -> None:
        """Make the batches that are still missing. ``store`` gets each, with its labels."""
        warn_of_idle_gpus(self._task, self._context)
        job.track("inversion", self)
        gallery = job.gallery or Gallery(self._model.classes, is_synthetic=True)
        with closing(self._runner.optimizer), job.loop():
            for span in self._spans[self._runner.batches :]:
                batch = self._runner.next_batch(span, job)
                store(span, batch.images, batch.labels)
                metrics = self._measure(span, batch, gallery)
                done = self._runner.batches * self._task.steps
                job.step(done, lambda _, metrics=metrics: metrics, log=True)  # type: ignore[misc]
                job.safe_point(done, force=done == self.steps)

    def _measure(self, span: range, batch: SyntheticBatch, gallery: Gallery) -> StepMetrics:
        context, pixels = self._context, to_uint8(batch.images)
        shard = context.group.shard(len(span))
        self.synthetic.add(context.precision.from_uint8(pixels[shard]), batch.labels[shard])
        if span.start == 0:
            images = noise_images(self._model, context.rng.at("noise"), shard, context)
            self.noise.add(images, batch.labels[shard])
        totals = {"images/made": span.stop, "images/gap": self.synthetic.moments.gap}
        has_grown = gallery.add(pixels, batch.labels)
        return StepMetrics(self._runner.metrics | totals, gallery if has_grown else None)
