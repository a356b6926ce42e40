"""What the synthesis loop optimises."""

from abc import ABC, abstractmethod

from torch import Tensor

from deepinv.execution.optimizer import ScaledOptimizer
from deepinv.execution.rng import RngKey
from deepinv.execution.state import State
from deepinv.synthesis.schedule import StepInfo
from deepinv.synthesis.stack import Stack


class ImageSource(ABC):
    """Parameters that give this rank's images of a stack, and their optimiser."""

    optimizer: ScaledOptimizer

    @abstractmethod
    def start(self, rng: RngKey, stack: Stack) -> None:
        """Begin new images."""

    @abstractmethod
    def render(self, stack: Stack, info: StepInfo) -> Tensor:
        """The images, of at least ``info.size``, with 0 for black and 1 for white."""

    def update(self, info: StepInfo) -> None:
        """Step along the gradients of the last ``render``."""
        self.optimizer.update()

    @abstractmethod
    def result(self) -> Tensor:
        """The finished images, at full size and in [0, 1]."""

    def image_state(self) -> State:
        """The unfinished images. Each tensor in it is a scalar, or has a row for each image."""
        return self.optimizer.state_dict()

    def resume(self, rng: RngKey, stack: Stack, image_state: State) -> None:
        """Go on with unfinished images, in place of ``start``."""
        self.start(rng, stack)
        self.optimizer.load_state_dict(image_state)

    def state_dict(self) -> State:
        """What lasts from one stack to the next, and is the same on all ranks."""
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        pass
