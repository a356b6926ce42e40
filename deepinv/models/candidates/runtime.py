"""What a comparison needs of the runtime in which a candidate runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from deepinv.models.litert.runtime import Feeding


class Input(NamedTuple):
    """One input of a candidate. A free axis has size 0.

    ``dtype`` is that of the values which it is given, so a float where the file knows their scale.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        sizes = ", ".join(str(size or "any") for size in self.shape)
        return f"{self.name} of shape [{sizes}]"


def count_weights(shapes: Iterable[Sequence[int]]) -> int:
    """The values in the kernels and matrices among constants of those ``shapes``."""
    return sum(math.prod(shape) for shape in shapes if len(shape) >= 2)


class Runtime:
    """A network, ready to run. There is a subclass for each format.

    Attributes:
        name: What the runtime is called.
        files: The content of the files that hold the network.
        weights: As ``count_weights`` gives them, or 0 if they cannot be seen.
        feeding: How it takes its images, if it is deepinv's own and says so.
        takes_other_inputs: Whether it has the original's inputs beside the images, if any.
    """

    name: str
    inputs: list[Input]
    files: Sequence[bytes] = ()
    weights = 0
    feeding: Feeding | None = None
    takes_other_inputs = True

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """The outputs by name, in their order, for one batch of a size that it takes."""
        raise NotImplementedError

    def size(self) -> int | None:
        """In bytes, if that is known."""
        return sum(map(len, self.files))

    def reading(self, names: Sequence[str]) -> "Runtime | None":
        """The same network with its tensors of those ``names`` as outputs, if it has them all."""
        return None

    def without_tail(self) -> "Runtime":
        """The same network up to its last float tensors, as far as the format can be cut."""
        return self

    def with_exact_softmax(self) -> "Runtime":
        """The same network, without the rounding of a last softmax.

        In 8 or 16 bits most probabilities are 0, and no error can be measured on their logarithms.
        """
        return self

    def for_timing(self) -> "Runtime | None":
        """The same network on one thread, if it can be timed."""
        return None

    def original_for_timing(self, network: nn.Module) -> "Runtime | None":
        """The original's ``network`` in this runtime on one thread, if it runs there as it is."""
        return None
