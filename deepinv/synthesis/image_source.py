"""What the synthesis loop optimises."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from deepinv.execution.optimizer import ScaledOptimizer
from deepinv.execution.rng import RngKey
from deepinv.execution.state import PerRank, State
from deepinv.synthesis.schedule import Size, StepInfo


def freedom(size: Size) -> float:
    """How much an image needs regularising: 1 from 224 pixels up, and 0.38 at 32.

    Small images have little room for patterns that fool a model. Held as tightly as large ones,
    all of a class become one prototype.
    """
    return min(1.0, math.sqrt(math.sqrt(math.prod(size)) / 224))


class ImageSource(ABC):
    """Parameters that give this rank's shard of a batch, and their optimiser."""

    optimizer: ScaledOptimizer
    outlives_batches = False
    _shard: slice

    @abstractmethod
    def restart(self, rng: RngKey, shard: slice) -> None:
        """Begin a new batch."""

    @abstractmethod
    def render(self, info: StepInfo) -> Tensor:
        """The images, of at least ``tick.size``, with 0 for black and 1 for white."""

    def update(self, info: StepInfo) -> None:
        """Step along the gradients of the last ``render``."""
        self.optimizer.update()

    @abstractmethod
    def result(self) -> Tensor:
        """The finished images, at full size and in [0, 1]."""

    def state_dict(self) -> State:
        """By default, each parameter has a row for each of this rank's images."""
        return {"ranks": PerRank(self.optimizer.state_dict())}

    def load_state_dict(self, state: State) -> None:
        first, weights = state["ranks"][0], []
        for parts in zip(*(rank["weights"] for rank in state["ranks"]), strict=True):
            rows = {k: [one[k] for one in parts if k in one] for k in parts[0] if k != "step"}
            weights.append(parts[0] | {k: torch.cat(v)[self._shard] for k, v in rows.items()})
        self.optimizer.load_state_dict(first | {"weights": weights})
