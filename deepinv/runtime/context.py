"""Where, in what precision and with which random numbers a method runs."""

from dataclasses import dataclass

from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.runtime.draws import Draws
from deepinv.runtime.modules import Model
from deepinv.runtime.precision import Precision


@dataclass(frozen=True)
class Context:
    world: World
    precision: Precision
    draws: Draws
    command: str | None = None  # the one that resumes the job

    @property
    def group(self) -> Group:
        return self.world.group

    def place(self, model: Model) -> Model:
        return model.to(self.world.device, self.precision.dtype)

    def begin(self, *step: str | int) -> Draws:
        """The draws of one step. Also seeds the models' own draws, which differ by rank."""
        draws = self.draws.at(*step)
        draws.at("models", self.group.rank).seed_torch()
        return draws
