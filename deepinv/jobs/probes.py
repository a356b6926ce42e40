"""What the plan measures of the networks and the machine, in order to choose its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from deepinv.derivatives.jvp import penalty_obstacle
from deepinv.distributed.collectives import all_gather_objects
from deepinv.evaluation.cost import activation_bytes
from deepinv.evaluation.margins import Margins
from deepinv.evaluation.mirroring import allows_mirroring
from deepinv.execution.context import Context
from deepinv.images.noise import example_images
from deepinv.images.tone import Tone
from deepinv.jobs.networks import Networks
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import faithful_copy
from deepinv.modules.outputs import all_values
from deepinv.options import AUTO, HardwareOptions
from deepinv.synthesis.guidance import Basis, Guidance
from deepinv.training.training_mode import set_training_mode
from deepinv.trees import Tree

Value = TypeVar("Value")

_USUAL_GPU_MEMORY = 80.0  # in GB, for a plan for GPUs that are not there to be measured
# The jvp penalty's weight suits an output of so many logits, whose squares sum to about so much.
_TYPICAL_LOGITS = 10
_TYPICAL_SQUARED_LENGTH = 100


@dataclass
class Probes:
    """Measurements of the job's networks and machine.

    Each is made when it is first needed, and all ranks get rank 0's result.

    Attributes:
        has_image_tensor: Whether the caller passed the images themselves.
        notes: What the plan has to say of its choices, beside their values.
    """

    networks: Networks
    guidance: Guidance
    context: Context
    has_image_tensor: bool = False
    notes: list[str] = field(default_factory=list)
    _made: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def model(self) -> ImageModel:
        return self.networks.model

    @property
    def side(self) -> float:
        """The side of a square image with as many pixels as the model takes."""
        return math.sqrt(math.prod(self.model.input_size[1:]))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def once(self, name: str, make: Callable[[], Value]) -> Value:
        """What ``make`` first gave under that ``name``, for a task's plan and stages to share."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def hardware(self, given: HardwareOptions) -> Tree:
        """The defaults of ``hardware``: the job's own GPUs, and the memory of the smallest."""
        world = self.context.world
        if world.device.type == "cuda":
            memory = torch.cuda.get_device_properties(world.device).total_memory
            smallest = min(all_gather_objects(memory, world.host_group))
            return {"gpus": world.group.size, "gpu_memory": round(smallest / 2**30, 1)}
        if given.gpus == AUTO:
            return {"gpus": 0 if given.gpu_memory == AUTO else 1}
        return {"gpu_memory": _USUAL_GPU_MEMORY} if given.gpus else {}

    @cached_property
    def basis(self) -> Basis | None:
        """What chiefly shapes the model's images."""
        with self.context.world.sync_errors():
            basis, obstacle = self.guidance.basis, self.guidance.no_output_gradient
        if obstacle is not None and basis is None:
            self.note(f"It has no gradient, because {obstacle}. Drawn images stay unrefined")
        elif obstacle is not None:
            self.note(f"Its output has no gradient, because {obstacle}. Only its statistics count")
        return basis

    @cached_property
    def allows_mirroring(self) -> bool:
        return self.context.world.on_first_rank(
            lambda: allows_mirroring(self.model, self.context.precision)
        )

    @cached_property
    def tone(self) -> Tone | None:
        return self.context.world.on_first_rank(lambda: Tone.of(self.model, self.networks.memory))

    @cached_property
    def margins(self) -> Margins | None:
        """How near the model's answers are to a tie, if it chooses among options."""
        if not self.model.kind.has_choices:
            return None
        measure = partial(Margins.of, self.model, self.tone, self.context)
        return self.context.world.on_first_rank(measure)

    def _activation_bytes(self, basis: Basis | None) -> int:
        """The bytes of one image's activations, in the networks that a step of synthesis runs."""
        if basis is None:
            return 0 if self.guidance.no_output_gradient else activation_bytes(self.model)
        total = activation_bytes(self.guidance.guided_model())
        student = self.networks.by_role.get("student")
        return total if student is None else total + activation_bytes(student)

    @cached_property
    def bytes_per_image(self) -> int:
        """The memory that an image takes in a step of synthesis, without autocast."""
        basis = self.basis
        return self.context.world.on_first_rank(lambda: self._activation_bytes(basis))

    def jvp_obstacle(self, of_new_student: bool, *, matches_teacher: bool) -> str | None:
        """Why the new student, or else a cut of the model, cannot train on the jvp penalty."""

        def obstacle() -> str | None:
            if of_new_student:
                student = set_training_mode(faithful_copy(self.networks.by_role["student"]))
            else:
                student = faithful_copy(self.model).requires_grad_()
            with self.context.precision.autocast():
                teacher = self.model if matches_teacher else None
                return penalty_obstacle(student, example_images(student, self.context), teacher)

        return self.context.world.on_first_rank(obstacle)

    @cached_property
    def jvp_output_scale(self) -> float:
        """The factor that gives the model's output the squared length of ten typical logits."""
        model = self.model
        if model.kind.is_classifier:
            return min(1.0, _TYPICAL_LOGITS / len(model.classes))

        @torch.no_grad()
        def scale() -> float:
            example = example_images(model, self.context)
            squared_length = float(all_values(model(example)).square().sum()) / len(example)
            factor = _TYPICAL_SQUARED_LENGTH / max(squared_length, 1e-12)
            return float(f"{factor:.2g}")

        return self.context.world.on_first_rank(scale)
