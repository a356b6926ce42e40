"""Where, in what precision and with which random numbers a method runs."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.execution.precision import Precision
from deepinv.execution.recurrent_layers import allow_backward_in_eval
from deepinv.execution.rng import RngKey

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Context:
    """The ranks, the number format and the root random key of a job."""

    world: World
    precision: Precision
    rng: RngKey

    @property
    def group(self) -> Group:
        return self.world.group

    def place(self, model: Model) -> Model:
        """Move ``model``, which is the job's own, to its device and number format, in place."""
        if self.world.device.type == "cuda":
            allow_backward_in_eval(model)
        return model.to(self.world.device, self.precision.dtype)

    def begin(self, *step: str | int) -> RngKey:
        """The draws of one step. Also seeds the models' own draws, which differ by rank."""
        rng = self.rng.at(*step)
        rng.at("models", self.group.rank).seed_torch(self.world.device)
        return rng
