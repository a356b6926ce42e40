"""The student's training loop, on the images of any provider."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from deepinv.compression.distillation.head_refit import batches_for, find_head, refit_head
from deepinv.compression.distillation.hints import HintLoss
from deepinv.compression.distillation.loss import DistillationLoss
from deepinv.compression.image_providers import ImageProvider
from deepinv.compression.pruning.pruner import Pruner
from deepinv.derivatives.jvp import penalty_obstacle
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint, setting, warn
from deepinv.events.job import Job, StepMetrics
from deepinv.execution.context import Context
from deepinv.execution.rng import RngKey
from deepinv.execution.state import PerRank, State, rank_metrics
from deepinv.images.noise import example_images
from deepinv.images.views import jitter, on_backdrops, tinted
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.weights.channel_plan import Plan, plans_of
from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from deepinv.modules.outputs import Output, all_values
from deepinv.options import JvpOptions, StudentTraining
from deepinv.synthesis.teacher import fastest_copy
from deepinv.training.trainer import Trainer
from deepinv.training.training_mode import set_training_mode


def student_view(task: StudentTraining, images: Tensor, rng: RngKey, shard: slice) -> Tensor:
    """Nothing here interpolates: a student of blurred images fails on sharp ones."""
    images = jitter(images, rng, shard, shift=task.shift, flip=task.flip)
    return tinted(images, rng, shard, task.colour)


@dataclass
class _Progress:
    """What a checkpoint holds of a student. ``terms`` are this rank's latest losses."""

    trainer: Trainer
    group: Group
    terms: dict[str, Tensor | float] = field(default_factory=dict)

    def state_dict(self) -> State:
        terms = PerRank({name: float(term) for name, term in self.terms.items()})
        return {"trainer": self.trainer.state_dict(), "terms": terms}

    def load_state_dict(self, state: State) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.terms = rank_metrics(state["terms"], self.group)


@dataclass(frozen=True)
class Distiller:
    """Distillation from ``teacher``. With a ``pruner``, the student is one it has cut."""

    teacher: ImageModel
    pruner: Pruner | None
    task: StudentTraining
    jvp: JvpOptions
    context: Context

    def fit(
        self,
        student: ImageModel,
        provider: ImageProvider,
        job: Job,
        metrics: Callable[[Mapping[str, Tensor | float], bool], StepMetrics] | None = None,
        control: str = "",
        first_step: int = 0,
    ) -> None:
        """Train ``student`` in place, on a prepared ``provider``. Every rank must call this.

        Its steps follow the job's ``first_step``. ``metrics`` gets this rank's latest values, and
        whether to evaluate. A ``control`` has none: its steps are not the job's.
        """
        task, context = self.task, self.context
        plan = plans_of(student.network)[-1] if self.pruner else {}
        state = _Progress(trainer := self._trainer(student, plan), context.group)
        job.track(f"{control} student".strip(), state)
        loss_fn, share = self._loss(student, plan), context.group.share(task.batch_size)
        if loss_fn.features and not self.pruner:
            job.track(f"{control} hints".strip(), loss_fn.features)

        def logged(evaluates: bool) -> StepMetrics:
            assert metrics is not None
            losses = {f"loss/{name}": float(term) for name, term in state.terms.items()}
            values = {"loss": sum(losses.values()), **losses}
            return metrics(values | {"batch_fidelity": self._fidelity(*outputs)}, evaluates)

        with job.loop():
            for step in range(trainer.done, task.steps):
                provider.refill(step)
                with oom_hint(setting("batch_size")):
                    images, tangent = self._batch(provider, student, step, loss_fn.uses_jvp(step))
                    with context.precision.autocast():
                        loss, terms, outputs = loss_fn(trainer.parallel, images, tangent, share)
                    trainer.update(loss)
                state.terms |= terms
                job.losses(number := first_step + step + 1, terms, control)
                if step + 1 == task.steps and loss_fn.features and not self.pruner:
                    self._refit_head(student, loss_fn.teacher, provider)
                if metrics is not None:
                    job.step(number, logged)
                job.safe_point(number, force=step + 1 == task.steps)

    def _trainer(self, student: ImageModel, plan: Plan) -> Trainer:
        if self.pruner is None:
            set_training_mode(student)
        else:  # its BatchNorm statistics are of real images, so they stay
            for name in self.pruner.fixed_layers(plan):
                student.network.get_submodule(name).requires_grad_(False)
            student.eval()
        task, example = self.task, example_images(student, self.context)
        return Trainer(student.with_all_outputs(), example, self.context, task, task.optimizer)

    def _refit_head(self, student: ImageModel, teacher: nn.Module, provider: ImageProvider) -> None:
        """On the batches that would have followed the last step."""

        def batch(step: int) -> tuple[Tensor, Tensor]:
            images, _ = self._batch(provider, student, step, with_tangent=False)
            with self.context.precision.autocast():
                return images, teacher(images)[0]

        head = find_head(student, example_images(student, self.context))
        if (
            student.kind.is_classifier
            and head is not None
            and (count := batches_for(head, self.task))
        ):
            steps = range(self.task.steps, self.task.steps + count)
            refit_head(student, head, map(batch, steps), self.context.group)

    @torch.no_grad()
    def _fidelity(self, outputs: Output, targets: Output) -> float:
        """On the latest batch, which the student has only now learned from."""
        kind, group = self.teacher.kind, self.context.world.host_group
        if (counts := kind.agreement(outputs, targets)) is None:
            squares = kind.distillation_loss(outputs, targets, 1.0).cpu() / REGRESSION_WEIGHT
            return kind.expected_fidelity(
                float(torch.cat(all_gather_objects(squares, group)).mean().sqrt())
            )
        ranks = all_gather_objects(counts.double().sum(0).cpu(), group)
        return float(kind.fidelity(torch.stack(ranks).sum(0)).nan_to_num(100))

    def _loss(self, student: ImageModel, plan: Plan) -> DistillationLoss:
        task, jvp, example = self.task, self.jvp, example_images(student, self.context)
        teacher = self.teacher.with_all_outputs()
        teacher = fastest_copy(teacher, student.input_size, self.context.precision)
        teacher = with_folded_batchnorm(teacher, example)
        hints = (
            HintLoss(teacher, student, example, self.context.group, plan)
            if task.feature_weight
            else None
        )
        return DistillationLoss(
            teacher,
            student.outputs,
            self.context.group,
            task.temperature,
            jvp.kind if self._takes_jvp(student, teacher.for_job(), example) else "none",
            jvp.weight,
            jvp.every,
            hints if hints and hints.pairs else None,
            task.feature_weight,
            self._jvp_scale(teacher.for_job()),
        )

    def _takes_jvp(self, student: ImageModel, teacher: ImageModel, example: Tensor) -> bool:
        if self.jvp.kind == "none" or not self.jvp.weight:
            return False
        guide = teacher if self.jvp.kind == "match" else None
        with self.context.precision.autocast():
            obstacle = penalty_obstacle(student, example, guide)
        if obstacle is not None:
            warn(
                f"the student trains without the jvp penalty, as with {setting('jvp_kind')}=none, "
                f"because PyTorch cannot differentiate it ({obstacle})"
            )
        return obstacle is None

    @torch.no_grad()
    def _jvp_scale(self, teacher: ImageModel) -> float:
        """The factor that gives any output the squared length of ten typical logits."""
        if teacher.kind.is_classifier:
            return min(1.0, 10 / len(teacher.classes))
        example = example_images(teacher, self.context)
        return 100 * len(example) / max(float(all_values(teacher(example)).square().sum()), 1e-12)

    def _batch(
        self, provider: ImageProvider, student: ImageModel, step: int, with_tangent: bool
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's shard of a step's images, after mixup, and of its tangents."""
        task, context = self.task, self.context
        rng, shard = context.begin("student", step), context.group.shard(task.batch_size)

        def view(name: str) -> Tensor:
            return student_view(task, provider.sample(rng.at(name), shard), rng.at(name), shard)

        images = view("first")
        if task.mix:
            amounts = task.mix * context.precision.place(rng.at("mix").uniform(shard))
            images = images.lerp(view("second"), amounts.view(-1, 1, 1, 1))
        images = on_backdrops(images, rng.at("backdrop"), shard, task.backdrop)
        if not with_tangent:
            return images, None
        # Unit variance after normalisation, so that one weight suits any input scale.
        noise = rng.at("tangent").normal(shard, student.input_size)
        return images, context.precision.place(noise) * student.spread
