"""The student's training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from deepinv.compression.distillation.head_refit import (
    batches_for,
    find_head,
    refit_head,
    shift_head,
)
from deepinv.compression.distillation.hints import HintLoss
from deepinv.compression.distillation.loss import DistillationLoss
from deepinv.compression.image_providers import TrainingImages
from deepinv.compression.pruning.pruner import Pruner
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint, setting
from deepinv.execution.context import Context
from deepinv.execution.progress import Metrics, StepProgress
from deepinv.execution.rng import RngKey
from deepinv.execution.state import PerRank, State, rank_metrics
from deepinv.images.noise import example_images
from deepinv.images.views import jitter, on_backdrops, tinted
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.channels import fidelity_of_error
from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.outputs.regression import Regression
from deepinv.models.weights.channel_plan import Plan, plans_of
from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from deepinv.modules.outputs import Output
from deepinv.options import AUTO, JvpOptions, StudentTraining
from deepinv.synthesis.teacher import fastest_copy
from deepinv.training.trainer import Trainer
from deepinv.training.training_mode import set_training_mode


def student_view(training: StudentTraining, images: Tensor, rng: RngKey, shard: slice) -> Tensor:
    """The ``images``, shifted, flipped and tinted at random for a student to learn from.

    Nothing here interpolates: a student of blurred images fails on sharp ones.
    """
    images = jitter(images, rng, shard, shift=training.shift, flip=training.flip)
    return tinted(images, rng, shard, training.colour)


@dataclass
class _StudentState:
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
    training: StudentTraining
    jvp: JvpOptions
    context: Context
    pruner: Pruner | None = None

    def fit(
        self,
        student: ImageModel,
        images: TrainingImages,
        progress: StepProgress,
        more_metrics: Callable[[], Metrics] = dict,
    ) -> None:
        """Train ``student`` in place. Every rank must call this."""
        training, context = self.training, self.context
        plan = plans_of(student.network)[-1] if self.pruner else {}
        trainer = self._trainer(student, plan)
        state = _StudentState(trainer, context.group)
        progress.track("student", state)
        loss_fn = self._loss(student, plan)
        has_adapters = loss_fn.features is not None and self.pruner is None
        if loss_fn.features and has_adapters:
            progress.track("hints", loss_fn.features)
        is_new_regressor = self.pruner is None and isinstance(student.kind, Regression)
        image_weight = context.group.share(training.batch_size)

        def metrics(outputs: Output, targets: Output) -> Metrics:
            losses = {f"loss/{name}": float(term) for name, term in state.terms.items()}
            fidelity = {"batch_fidelity": self._fidelity(outputs, targets)}
            values = {"loss": sum(losses.values()), **losses, **fidelity}
            return {**values, **images.provider.metrics(), **more_metrics()}

        with progress.loop():
            for step in range(trainer.done, training.steps):
                is_last = step + 1 == training.steps
                images.provider.refill(step)
                with oom_hint(setting("batch_size")):
                    if step == 0 and is_new_regressor:
                        self._shift_head(student, loss_fn.teacher, images)
                    batch = self._batch(images, step)
                    tangent = self._tangent(student, step) if loss_fn.uses_jvp(step) else None
                    with context.precision.autocast():
                        loss, terms, main_outputs = loss_fn(
                            trainer.parallel, batch, tangent, image_weight, step
                        )
                    trainer.update(loss)
                state.terms |= terms
                if is_last and has_adapters:
                    self._refit_head(student, loss_fn.teacher, images)
                progress.step(terms, partial(metrics, *main_outputs), images=len(batch))
                if is_last:
                    progress.safe_point(force=True)

    def _trainer(self, student: ImageModel, plan: Plan) -> Trainer:
        """Set the student's mode and freeze what must not train, then make its ``Trainer``."""
        if self.pruner is None:
            set_training_mode(student)
        else:  # its BatchNorm statistics are of real images, so they stay
            for name in self.pruner.fixed_layers(plan):
                student.network.get_submodule(name).requires_grad_(False)
            student.eval()
        training, context = self.training, self.context
        example = example_images(student, context)
        return Trainer(student.with_all_outputs(), example, context, training, training.optimizer)

    def _labelled_batch(
        self, teacher: nn.Module, images: TrainingImages, step: int
    ) -> tuple[Tensor, Tensor]:
        """This rank's shard of a step's images, and the teacher's main output for them."""
        batch = self._batch(images, step)
        with self.context.precision.autocast():
            targets, _ = teacher(batch)
        return batch, targets

    def _shift_head(self, student: ImageModel, teacher: nn.Module, images: TrainingImages) -> None:
        """Start a new regressor at its teacher's mean."""
        head = find_head(student, example_images(student, self.context))
        if head is not None:
            shift_head(student, head, self._labelled_batch(teacher, images, 0), self.context.group)

    def _refit_head(self, student: ImageModel, teacher: nn.Module, images: TrainingImages) -> None:
        """Solve the linear head, on the batches that would have followed the last step."""
        kind = student.kind
        head = find_head(student, example_images(student, self.context))
        if head is None or not (kind.is_classifier or isinstance(kind.also or kind, Regression)):
            return
        batch_count = batches_for(head, self.training)
        if batch_count > 0:
            steps = range(self.training.steps, self.training.steps + batch_count)
            batches = (self._labelled_batch(teacher, images, step) for step in steps)
            refit_head(student, head, batches, self.context.group)

    @torch.no_grad()
    def _fidelity(self, outputs: Output, targets: Output) -> float:
        """The fidelity on the latest batch of all ranks, before the student learned from it."""
        kind, group = self.teacher.kind, self.context.world.host_group
        counts = kind.agreement(outputs, targets)
        if counts is None:
            losses = kind.distillation_loss(outputs, targets, 1.0).cpu()
            squared_errors = losses / REGRESSION_WEIGHT
            error = torch.cat(all_gather_objects(squared_errors, group)).mean().sqrt()
            return fidelity_of_error(float(error))
        by_rank = all_gather_objects(counts.double().sum(0).cpu(), group)
        return float(kind.fidelity(torch.stack(by_rank).sum(0)).nan_to_num(100))

    def _loss(self, student: ImageModel, plan: Plan) -> DistillationLoss:
        training, context = self.training, self.context
        example = example_images(student, context)
        teacher = fastest_copy(
            self.teacher.with_all_outputs(), student.input_size, context.precision
        )
        teacher = with_folded_batchnorm(teacher, example)
        hints = None
        if training.feature_weight:
            # It stays AUTO for a pruned student, which has no adapters to fit.
            every = 1 if training.hint_every == AUTO else training.hint_every
            hints = HintLoss(teacher, student, example, context.group, plan, every=every)
        return DistillationLoss(
            teacher=teacher,
            outputs=student.outputs,
            group=context.group,
            temperature=training.temperature,
            jvp_kind=self.jvp.kind,
            jvp_weight=self.jvp.weight,
            jvp_every=self.jvp.every,
            features=hints if hints and hints.pairs else None,
            feature_weight=training.feature_weight,
            output_scale=self.jvp.output_scale,
        )

    def _batch(self, images: TrainingImages, step: int) -> Tensor:
        """This rank's shard of a step's images, after mixup."""
        training, context = self.training, self.context
        rng, shard = context.begin("student", step), context.group.shard(training.batch_size)

        def views(name: str) -> Tensor:
            return student_view(training, images.sample(rng.at(name), shard), rng.at(name), shard)

        batch = views("first")
        if training.mix:
            amounts = training.mix * context.precision.place(rng.at("mix").uniform(shard))
            # Without synchronized BatchNorm, a step depends on the number of ranks anyway. Then
            # partners from the same shard save an exchange of images between the ranks.
            partners = batch.roll(1, 0) if training.sync_batchnorm is False else views("second")
            batch = batch.lerp(partners, amounts.view(-1, 1, 1, 1))
        return on_backdrops(batch, rng.at("backdrop"), shard, training.backdrop)

    def _tangent(self, student: ImageModel, step: int) -> Tensor:
        """The random direction of a step's jvp, for this rank's shard.

        It has unit variance after normalisation, so that one weight suits any input scale.
        """
        context = self.context
        shard = context.group.shard(self.training.batch_size)
        rng = context.rng.at("student", step, "tangent")
        noise = rng.normal_on(context.world.device, shard, student.input_size)
        return context.precision.place(noise) * student.spread
