"""One student's training, from whichever supply of images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from deepinv.config import Config, Distill
from deepinv.distillation.features import Features
from deepinv.distillation.objective import Objective
from deepinv.distillation.training import Trainer
from deepinv.distributed.group import Group
from deepinv.errors import blaming
from deepinv.models.classifier import Classifier
from deepinv.pruning.plan import Plan, cut
from deepinv.pruning.pruner import Pruner
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.folding import with_folded_batchnorm
from deepinv.runtime.signals import signals
from deepinv.runtime.state import Own, State, own_figures
from deepinv.synthesis.augment import jitter
from deepinv.synthesis.teacher import fastest_copy
from deepinv.tasks.images import example_images
from deepinv.tasks.supplies import Supply, views_of


@dataclass
class _Lesson:
    trainer: Trainer
    plan: Plan
    group: Group
    terms: dict[str, Tensor | float] = field(default_factory=dict)

    def state_dict(self) -> State:
        terms = Own({name: float(term) for name, term in self.terms.items()})
        return {"trainer": self.trainer.state_dict(), "plan": self.plan, "terms": terms}

    def load_state_dict(self, state: State) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.terms = own_figures(state["terms"], self.group)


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

    def _pruned(
        self, student: Classifier, supply: Supply, reporter: Reporter, saved: State | None
    ) -> Plan:
        if self.pruner is None:
            return {}
        if saved is not None:
            with blaming("the checkpoint's channel plan does not fit the model"):
                cut(student.network, saved["plan"])
            return saved["plan"]
        reporter.say("ranking channels and refitting layers")
        return self.pruner.prune(student, views_of(supply, self._view, self.teacher, self.context))

    def _objective(self, student: Classifier, plan: Plan, example: Tensor) -> Objective:
        task, jvp, features = self._task, self.config.jvp, None
        if self.pruner and task.feature_weight and (channels := self.pruner.features(plan)):
            features = Features(self.teacher.network, student.network, channels)
        teacher = fastest_copy(self.teacher, student.input_size, self.context.precision)
        options = jvp.kind, jvp.weight, jvp.every, features, task.feature_weight
        return Objective(with_folded_batchnorm(teacher, example), task.temperature, *options)

    def give(
        self,
        student: Classifier,
        supply: Supply,
        reporter: Reporter,
        watch: Callable[[int, Mapping[str, Tensor | float]], None] | None = None,
        control: str = "",
    ) -> None:
        """``watch`` gets the steps done, and this rank's latest value of each term."""
        task, context, keeper = self._task, self.context, reporter.keeper
        name = f"{control} student".strip()
        with signals.deferred():
            supply.prepare(reporter)
        saved = keeper.saved(name)
        plan = self._pruned(student, supply, reporter, saved)
        example = example_images(student, context)
        objective = self._objective(student, plan, example)
        # A pruned student's BatchNorm statistics are of real images, and worth keeping.
        student.train(self.pruner is None)
        options = task.model_dump(include={"steps", "lr", "weight_decay"})
        trainer = Trainer(student, example, context, **options)
        keeper.track(name, lesson := _Lesson(trainer, plan, context.group))
        share = context.group.share(task.batch_size)
        with signals.deferred():
            if plan and saved is None:
                keeper.point(0, force=True)
            for step in range(trainer.done, task.steps):
                supply.refill(step)
                images, tangent = self._batch(supply, student, step, objective.uses_jvp(step))
                with context.precision.autocast():
                    loss, latest = objective(trainer.parallel, images, tangent, share)
                trainer.update(loss)
                lesson.terms |= latest
                keeper.losses.add(step + 1, latest, control)
                if watch is not None:
                    watch(step + 1, lesson.terms)
                keeper.point(step + 1, force=step + 1 == task.steps)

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
