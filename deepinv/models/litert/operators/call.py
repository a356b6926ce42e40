"""What the translation of one ONNX node is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepinv.models.litert.tensors import Array, Grid, Shape
from deepinv.models.litert.values import Value


class Untranslatable(Exception):
    """A use of an operator that has no translation. Its text follows "a Resize node"."""


class Constant(NamedTuple):
    """Real ``values``. Quantized weights are multiples of ``steps``, which broadcast to them."""

    values: Array
    steps: Array | None = None


@dataclass(frozen=True)
class Call:
    """A node, with its ``inputs`` as the file has them, and the ``shapes`` of its outputs.

    With a ``grid``, it computes in integers: its inputs are INT8, and its output goes on that grid.
    """

    inputs: Sequence[Value | Constant | None]
    attributes: Mapping[str, Any]
    shapes: Sequence[Shape]
    grid: Grid | None
    is_only_reader: bool  # of its first input

    @property
    def x(self) -> Value:
        return self.value(0)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def is_constant(self, index: int) -> bool:
        return isinstance(self.inputs[index], Constant)

    def value(self, index: int) -> Value:
        given = self.inputs[index]
        assert given is not None
        return Value.constant(given.values) if isinstance(given, Constant) else given

    def values(self) -> list[Value]:
        return [self.value(index) for index in range(len(self.inputs))]

    def constant(self, index: int) -> Constant:
        given = self.inputs[index]
        if not isinstance(given, Constant):
            raise Untranslatable(f"whose input {index + 1} is not a constant")
        return given

    def array(self, index: int, default: Any = None) -> Any:
        """The values of a constant input, or the ``default`` if the node leaves it out."""
        return self.constant(index).values if self.has(index) else default

    def check_fixed_size(self, index: int | None) -> None:
        """Refuse sizes that input ``index`` computes. The file would keep those of one example."""
        if index is not None and self.has(index) and not self.is_constant(index):
            raise Untranslatable("whose size depends on the values of the model's inputs")

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)
