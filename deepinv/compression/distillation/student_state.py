"""What a checkpoint holds of a student: its cut, how far that is mended, and its training."""

from dataclasses import dataclass, field

from torch import Tensor

from deepinv.compression.pruning.pruner import Pruner
from deepinv.errors import error_context
from deepinv.execution.context import Context
from deepinv.execution.state import PerRank, State, fill, rank_metrics
from deepinv.images.noise import example_images
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan
from deepinv.options import DistillOptions
from deepinv.training.trainer import Trainer
from deepinv.training.training_mode import set_training_mode


@dataclass
class StudentState:
    """``refitted`` counts passes after a cut, and ``terms`` are this rank's latest losses."""

    student: ImageModel
    context: Context
    task: DistillOptions
    pruner: Pruner | None
    plan: Plan = field(default_factory=dict)
    refitted: int = 0
    trainer: Trainer | None = None
    terms: dict[str, Tensor | float] = field(default_factory=dict)

    def cut(self, plan: Plan) -> None:
        self.plan = plan
        apply_plan(self.student.eval().network, plan)

    def start(self) -> Trainer:
        """Make the trainer, once the student has its final shape."""
        if self.pruner is not None:  # its BatchNorm statistics are of real images, so they stay
            self.student.eval()
        else:
            set_training_mode(self.student)
        if self.pruner is not None:
            for name in self.pruner.fixed_layers(self.plan):
                self.student.network.get_submodule(name).requires_grad_(False)
        example = example_images(self.student, self.context)
        student = self.student.with_all_outputs()
        self.trainer = Trainer(student, example, self.context, self.task, self.task.optimizer)
        return self.trainer

    def state_dict(self) -> State:
        if self.trainer is None:
            tensors = list(self.student.tensors())
            return {"plan": self.plan, "refitted": self.refitted, "tensors": tensors}
        terms = PerRank({name: float(term) for name, term in self.terms.items()})
        return {"trainer": self.trainer.state_dict(), "plan": self.plan, "terms": terms}

    def load_state_dict(self, state: State) -> None:
        if self.pruner is not None:
            with error_context("its channel plan does not fit the model"):
                self.cut(state["plan"])
        if "trainer" in state:
            self.start().load_state_dict(state["trainer"])
            self.terms = rank_metrics(state["terms"], self.context.group)
        else:
            self.refitted = state["refitted"]
            fill(self.student.tensors(), state["tensors"])
