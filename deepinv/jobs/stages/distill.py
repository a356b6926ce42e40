"""Train each model to answer as the original does."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.distillation.inheritance import inherit_weights
from deepinv.distributed.collectives import broadcast_tensors
from deepinv.errors import UserError, setting
from deepinv.evaluation.accuracy import score
from deepinv.events.job import Job, StepMetrics
from deepinv.execution.state import DictState, fill
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import plans_of
from deepinv.modules.copies import faithful_copy
from deepinv.options import CompressionOptions, DistillOptions

# In forward passes of the student: a step with a weight update, and the jvp penalty.
_TRAINING, _PENALTY = 4.5, 6.0


class Distill(Stage):
    """Trains the students in ``state.models``, or lets pruned models recover."""

    changes_models = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        plan, task = state.plan, state.plan.task
        if plan.training is None:
            raise UserError(f"the stage distill needs a student or a {setting('ratio')}")
        self._distiller = Distiller(
            state.original, state.pruner, plan.training, plan.jvp, state.context
        )
        self.steps, self.batch_size = plan.training.steps, plan.training.batch_size
        if isinstance(task, DistillOptions):
            state.remedies.insert(0, f"more {setting('steps')}")
        if isinstance(task, DistillOptions) and task.name == "distill":
            state.remedies.append("a larger student")
            for student in state.models.values():
                if task.inherit:
                    inherit_weights(student.network, state.original.network)
                broadcast_tensors(student.tensors(), state.context.group)
            if not any(weight.requires_grad for weight in state.models[OWN].parameters()):
                raise UserError("student has no parameter that requires grad")

    def seconds(self) -> float:
        state, jvp = self.state, self.state.plan.jvp
        passes = _TRAINING + (jvp.kind != "none") * _PENALTY / jvp.every
        each = state.forward_seconds() + passes * state.forward_seconds("student")
        return len(state.models) * self.steps * self.batch_size * each

    def _metrics(self, own: Mapping[str, Tensor | float], evaluates: bool) -> StepMetrics:
        state = self.state
        values = {**own, **state.images[OWN].metrics()}
        if not evaluates or state.plan.task.name == "quantize":  # which scores only its file
            return StepMetrics(values)
        real, size = state.baselines.eval_images, state.plan.eval.batch_size
        values |= score(state.models[OWN], real, state.context, size).metrics()
        return StepMetrics(values, state.images[OWN].gallery())

    def _trained(self, job: Job, name: str) -> ImageModel:
        state, student = self.state, self.state.models[name]
        plain = faithful_copy(student).eval()  # training synchronizes BatchNorm, and freezes layers
        if state.pruner and not any(plans_of(student.network)[-1].values()):  # nothing was cut
            return plain
        # An earlier version's checkpoint lacks the weights that its recovery began with.
        start = DictState[Any](tensors=None)
        if state.pruner and name == OWN:
            if job.done <= self.first_step:
                start["tensors"] = [one.detach().clone() for one in plain.tensors()]
            job.track("refitted", start)
        metrics = self._metrics if name == OWN else None
        self._distiller.fit(student, state.images[name], job, metrics, name, self.first_step)
        if start["tensors"] is not None:
            fill(plain.tensors(), start["tensors"])
            state.summary["recovered"] = not self._is_worse(student, plain, job)
            if not state.summary["recovered"]:
                state.lines["recovery"] = "undone, since it made the model worse"
                return plain
        plain.load_state_dict(student.state_dict())
        return plain

    def _is_worse(self, student: ImageModel, before: ImageModel, job: Job) -> bool:
        """Drawn images overrule those that the user gave only if they leave no doubt."""
        state, task = self.state, self.state.plan.task_as(CompressionOptions)
        old, new = (state.trial(job)(one).error for one in (before, student))
        is_given = state.given_images is not None or "own_images" in state.summary
        return new.low > old.high if is_given or task.control == "real" else new.value > old.value

    def run(self, job: Job) -> None:
        for name in self.state.models:
            if name != OWN:
                job.say(f"control: the same student on {name} images")
            self.state.models[name] = self.state.students[name] = self._trained(job, name)
