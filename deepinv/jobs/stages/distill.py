"""Train each model to answer as the original does."""

from collections.abc import Mapping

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
from deepinv.options import DistillOptions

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
        if state.pruner:
            if not any(plans_of(student.network)[-1].values()):  # nothing was cut
                return plain
            start = DictState(tensors=[one.detach().clone() for one in plain.tensors()])
            job.track(f"{name} refitted".strip(), start)
            fill(plain.tensors(), start["tensors"])
        metrics = self._metrics if name == OWN else None
        self._distiller.fit(student, state.images[name], job, metrics, name, self.first_step)
        if state.pruner:
            before, after = (state.trial(job)(one).error.value for one in (plain, student))
            state.summary |= {"recovered": after <= before} if name == OWN else {}
            if after > before:
                job.say("the recovery made the model worse, so it is undone")
                return plain
        plain.load_state_dict(student.state_dict())
        return plain

    def run(self, job: Job) -> None:
        for name in self.state.models:
            if name != OWN:
                job.say(f"control: the same student on {name} images")
            self.state.models[name] = self.state.students[name] = self._trained(job, name)
