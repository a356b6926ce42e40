"""Train the student, or the pruned model, to answer as the original does."""

from dataclasses import replace
from functools import partial

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.distillation.inheritance import inherit_weights
from deepinv.distributed.collectives import broadcast_tensors
from deepinv.errors import UserError, setting
from deepinv.evaluation.accuracy import score
from deepinv.execution.progress import Metrics
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import is_cut
from deepinv.modules.copies import faithful_copy
from deepinv.training.local_batchnorm import check_local_batch

_LR_DIVISOR = 10  # for the repeat of a recovery that did harm


class Distill(Stage):
    """Trains the module in ``state.models``.

    A recovery that clearly does harm is repeated at a lower rate, and undone if that does harm too.
    """

    task_type = CompressionTask
    task: CompressionTask
    must_follow = ("images",)
    must_precede = ("quantize", "judge", "export")

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        training = self.task.training()
        if training is None:
            raise UserError(f"the stage distill needs a student or a {setting('ratio')}")
        self._distiller = Distiller(
            setup.original, training, self.plan.jvp, self.context, state.pruner
        )
        self.steps = training.steps
        if self.task.starts_from == "student":
            check_local_batch(training, self.context.group)
            self._prepare(state.models["module"])

    def _prepare(self, student: ImageModel) -> None:
        if self.task.inherits_weights():
            inherit_weights(student.network, self.setup.original.network)
        broadcast_tensors(student.tensors(), self.context.group)
        if not any(weight.requires_grad for weight in student.parameters()):
            raise UserError("student has no parameter that requires grad")

    def seconds(self) -> float:
        uncut = replace(self._distiller, pruner=None)
        return timing.training_seconds(uncut, self.state.models["module"])

    def _evaluation(self, student: ImageModel, job: Job) -> Metrics:
        """The student's accuracy, when that is due. A quantization scores only its file."""
        if not job.is_evaluated() or "quantize" in self.task.stages:
            return {}
        assert self.state.images is not None
        job.show(self.state.images.provider.gallery())
        batch_size = self.plan.eval.batch_size
        return score(student, self.state.eval_images, self.context, batch_size).metrics()

    def _is_clearly_worse(self, trained: ImageModel, untrained: ImageModel, job: Job) -> bool:
        trial = self.state.trial
        assert trial is not None
        return trial.is_clearly_worse(trained, untrained, job)

    def _recovered_gently(self, untrained: ImageModel, job: Job) -> ImageModel:
        """A copy of ``untrained``, trained at a lower learning rate.

        Muon and AdamW take steps of a set length, which are too long for some models.
        """
        lr = self._distiller.training.lr / _LR_DIVISOR
        job.say(f"the recovery made the model worse, so it is repeated at a rate of {lr:.2g}")
        training = self._distiller.training.model_copy(update={"lr": lr})
        student, images = faithful_copy(untrained), self.state.images
        assert images is not None
        distiller = replace(self._distiller, training=training)
        distiller.fit(student, images, job.uncounted("gentle"))
        return student

    def run(self, job: Job) -> StageResult:
        state, student = self.state, self.state.models["module"]
        # Training synchronizes BatchNorm and freezes layers. So the result is a copy from before,
        # which stays untrained until it takes over the student's weights at the end.
        result = faithful_copy(student).eval()
        state.models["module"] = result
        is_recovery = state.pruner is not None
        if is_recovery and not is_cut(student.network):
            return StageResult()
        assert state.images is not None
        self._distiller.fit(student, state.images, job, partial(self._evaluation, student, job))
        lines = {}
        if is_recovery and not job.control and self._is_clearly_worse(student, result, job):
            student = self._recovered_gently(result, job)
            if self._is_clearly_worse(student, result, job):
                lines["recovery"] = "undone, since it made the model worse"
                return StageResult(summary={"recovered": False}, lines=lines)
            lines["recovery"] = "repeated at a tenth of the learning rate, which had done harm"
        result.load_state_dict(student.state_dict())
        return StageResult(summary={"recovered": True} if is_recovery else {}, lines=lines)
