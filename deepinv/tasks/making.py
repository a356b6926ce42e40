"""A logged and measured inversion, as ``task=invert`` and ``task=quantize`` run it."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from torch import Tensor

from deepinv.config import Config, Making, Synthesis, defaults_of
from deepinv.data.folders import to_bytes
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.run.pictures import Gallery
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.signals import signals
from deepinv.runtime.state import Block, State, Stateful
from deepinv.synthesis.objective import Losses
from deepinv.tasks.batches import Batches
from deepinv.tasks.images import noise_images
from deepinv.tasks.limits import check_checkpoint_size
from deepinv.tasks.measuring import Assessment
from deepinv.tasks.models import build_model, statistics_targets
from deepinv.tasks.recipes import build_synthesis


def _student(
    options: Synthesis, config: Config, model: Classifier, context: Context
) -> Classifier | None:
    """The trained student that the disagreement term needs. Also refuses idle settings."""
    defaults = defaults_of(f"synthesis/{options.source}")
    for key in ("steps", "batch_size", "every", "warmup_rounds"):
        if (value := getattr(options, key)) != defaults[key]:
            raise JobError(
                f"synthesis.{key}={value} is for the rounds of task=distill. "
                f"task={config.task.name} has task.steps and task.batch_size"
            )
    weight = options.terms.disagreement.weight
    if weight and (config.student.pretrained or config.student.weights):
        return build_model("student", config.student, context, model)
    if weight not in (0, defaults["terms"]["disagreement"]["weight"]):
        raise JobError(
            f"synthesis.terms.disagreement.weight={weight} needs a trained student to disagree "
            "with. Give student.weights, or student.pretrained=true"
        )
    return None


class Inversion:
    """``ours`` measures the images as they are saved, and ``noise`` one batch of noise.

    Batches that a task adds to ``kept`` are in its checkpoints.
    """

    def __init__(
        self,
        config: Config,
        model: Classifier,
        context: Context,
        verifier: Classifier | None = None,
    ) -> None:
        task, options = config.task, config.synthesis
        assert isinstance(task, Making)
        if not isinstance(options, Synthesis):
            raise JobError(f"synthesis=folder makes no images for task={config.task.name}")
        self._task, self._model, self._context = task, model, context
        with context.world.together():
            targets = statistics_targets(config, model)
            self._plan = Batches(task, model.classes, context)
            check_checkpoint_size(task, options, model, context)
            self.student = student = _student(options, config, model, context)
        self._synthesis = build_synthesis(
            model,
            task,
            options,
            config.statistics,
            context,
            targets=targets,
            student=student,
            compile=config.compile,
        )
        self.steps = task.steps * len(self._plan.spans)
        shard = task.micro_batch or context.group.shard_sizes(task.batch_size)[0]
        self.most = min(config.eval.batch_size, shard)
        self.assessment = partial(Assessment, model, verifier, targets, context, most=self.most)
        self.ours, self.noise = self.assessment(), self.assessment()
        self._parts: dict[str, Stateful] = {
            "synthesis": self._synthesis,
            "ours": self.ours,
            "noise": self.noise,
        }
        self._batches = 0
        self.kept: list[Tensor] = []

    def _figures(self, losses: Losses) -> dict[str, Tensor | float]:
        return {"loss": sum(losses.values()), **self._synthesis.figures(losses)}

    def state_dict(self) -> State:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        kept = [Block(f"images-{i}", one.clone) for i, one in enumerate(self.kept)]
        return {"batches": self._batches, "kept": kept, **parts}

    def load_state_dict(self, state: State) -> None:
        self._batches, self.kept = state["batches"], [block.read() for block in state["kept"]]
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def make(self, reporter: Reporter, store: Callable[[int, Tensor, Tensor], None]) -> None:
        """``store`` gets the number of each whole batch's first image, its bytes and its labels."""
        steps, context, keeper = self._task.steps, self._context, reporter.keeper
        keeper.track("inversion", self)
        gallery = reporter.gallery or Gallery(self._model.classes)

        def watch(batch: int, step: int, losses: Losses) -> None:
            done = batch * steps + step + 1
            keeper.losses.add(done, losses)
            is_logged = reporter.advance(done)
            if step + 1 == steps:  # logged and saved once its images are stored
                keeper.losses.check()
                return
            if is_logged:
                reporter.log(done, self._figures(losses))
            keeper.point(done)

        with closing(self._synthesis), signals.deferred():
            for span, made in self._plan.make(self._synthesis, watch, self._batches):
                values, pixels = self._figures(made.losses), to_bytes(made.images)
                store(span.start, pixels, made.labels)
                shard = context.group.shard(len(span))
                self.ours.add(context.precision.from_bytes(pixels[shard]), made.labels[shard])
                if span.start == 0:
                    images = noise_images(self._model, context.draws.at("noise"), shard, context)
                    self.noise.add(images, made.labels[shard])
                grown = gallery.add(pixels, made.labels)
                values |= {"images/made": span.stop, "images/gap": self.ours.tally.gap}
                self._batches += 1
                reporter.log(done := self._batches * steps, values, gallery if grown else None)
                keeper.point(done, force=done == self.steps)
