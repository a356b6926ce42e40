"""One student's training, from whichever supply of images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from deepinv.config import Config, Distill
from deepinv.distillation.features import Features
from deepinv.distillation.objective import Objective
from deepinv.distillation.training import Trainer
from deepinv.models.classifier import Classifier
from deepinv.pruning.pruner import Pruner
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.folding import with_folded_batchnorm
from deepinv.synthesis.augment import jitter
from deepinv.synthesis.teacher import fastest_copy
from deepinv.tasks.images import example_images
from deepinv.tasks.supplies import Supply, views_of


@dataclass(frozen=True)
class Lessons:
    """With a ``pruner``, the student starts as a copy of the teacher, and is cut first."""

    teacher: Classifier
    pruner: Pruner | None
    config: Config
    context: Context

    @property
    def _task(self) -> Distill:
        assert isinstance(self.config.task, Distill)
        return self.config.task

    def _view(self, images: Tensor, draws: Draws, shard: slice) -> Tensor:
        return jitter(images, draws, shard, shift=self._task.shift, flip=self._task.flip)

    def give(
        self, student: Classifier, supply: Supply, say: Callable[[str], None]
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yields the steps done, and this rank's latest value of each term."""
        task, jvp, context, features = self._task, self.config.jvp, self.context, None
        supply.prepare(say)
        if self.pruner is not None:
            say("ranking channels and refitting layers")
            views = views_of(supply, self._view, self.teacher, context)
            channels = self.pruner.features(self.pruner.prune(student, views))
            if task.feature_weight and channels:
                features = Features(self.teacher.network, student.network, channels)
        example = example_images(student, context)
        teacher = fastest_copy(self.teacher, student.input_size, context.precision)
        objective = Objective(
            with_folded_batchnorm(teacher, example),
            task.temperature,
            jvp.kind,
            jvp.weight,
            jvp.every,
            features,
            task.feature_weight,
        )
        # A pruned student's BatchNorm statistics are of real images, and worth keeping.
        student.train(self.pruner is None)
        options = task.model_dump(include={"steps", "lr", "weight_decay"})
        trainer = Trainer(student, example, context, **options)
        terms: dict[str, Tensor] = {}
        for step in range(task.steps):
            supply.refill(step)
            images, tangent = self._batch(supply, student, step, objective.uses_jvp(step))
            with context.precision.autocast():
                loss, latest = objective(
                    trainer.parallel, images, tangent, context.group.share(task.batch_size)
                )
            trainer.update(step, loss)
            terms |= latest
            yield step + 1, terms

    def _batch(
        self, supply: Supply, student: Classifier, step: int, with_tangent: bool
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's shard of a step's images, and of its tangents."""
        task, context = self._task, self.context
        draws, shard = context.begin("student", step), context.group.shard(task.batch_size)

        def view(name: str) -> Tensor:
            return self._view(supply.sample(draws.at(name), shard), draws.at(name), shard)

        images = view("first")
        if task.mix:
            amounts = task.mix * context.precision.place(draws.at("mix").uniform(shard))
            images = images.lerp(view("second"), amounts.view(-1, 1, 1, 1))
        if not with_tangent:
            return images, None
        # Unit variance after normalisation, so that one weight suits any input scale.
        noise = draws.at("tangent").normal(shard, student.input_size)
        return images, context.precision.place(noise) * student.std
