"""What the synthesis loop optimises."""

from abc import ABC, abstractmethod

from torch import Tensor

from deepinv.runtime.draws import Draws
from deepinv.runtime.precision import Descent
from deepinv.synthesis.schedule import Tick

GREY = 0.45  # the mean brightness of photographs


class Source(ABC):
    """Parameters that give this rank's shard of a batch, and their optimiser."""

    descent: Descent

    @abstractmethod
    def restart(self, draws: Draws, shard: slice) -> None:
        """Begin a new batch."""

    @abstractmethod
    def render(self, tick: Tick) -> Tensor:
        """The images, of at least ``tick.size``, with 0 for black and 1 for white."""

    def update(self, tick: Tick) -> None:
        """Step along the gradients of the last ``render``."""
        self.descent.update()

    @abstractmethod
    def result(self) -> Tensor:
        """The finished images, at full size and in [0, 1]."""
