"""ONNX's tensors as a ``.tflite`` file holds them, with their axes in any order.

ONNX's maps are NCHW and LiteRT's NHWC. A value remembers the order in which its axes are stored, so
a transposition is written only where an operator needs another.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from deepinv.models.litert import tensors
from deepinv.models.litert.tensors import Array, Grid, Shape, Tensor

NHWC = (0, 2, 3, 1)
# XNNPACK broadcasts a constant row by row. Over rows shorter than this, it is several times slower.
_SHORT_ROW = 16


class Value(NamedTuple):
    """Axis ``i`` of the ``tensor`` is axis ``order[i]`` of the ONNX tensor that it holds."""

    tensor: Tensor
    order: tuple[int, ...]

    @classmethod
    def plain(cls, tensor: Tensor) -> "Value":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @classmethod
    def constant(cls, data: Array) -> "Value":
        return cls.plain(tensors.constant(data))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        """The shape of the ONNX tensor."""
        return tuple(self.tensor.shape[self.position(axis)] for axis in range(self.rank))

    @property
    def grid(self) -> Grid | None:
        return self.tensor.grid

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    def position(self, axis: int) -> int:
        """Where an ONNX axis, which may be negative, is stored."""
        return self.order.index(axis % self.rank)

    def stored(self, by_axis: Sequence[Any]) -> list[Any]:
        """Something for each ONNX axis, such as its size, in the order of the tensor's axes."""
        return [by_axis[axis] for axis in self.order]

    def holding(self, tensor: Tensor) -> "Value":
        """Another ``tensor``, whose axes are in the same order."""
        return Value(tensor, self.order)

    def on_grid(self, grid: Grid | None) -> "Value":
        """Quantized to the ``grid``, or without one, dequantized."""
        if self.tensor.data is not None and self.grid is None:
            return self.holding(tensors.constant(self.tensor.data, grid))
        return self.holding(tensors.on_grid(self.tensor, grid))

    def cast(self, dtype: DTypeLike) -> "Value":
        """With another type. A quantized value counts as float."""
        if dtype == (tensors.FLOAT if self.grid else self.tensor.dtype):
            return self
        output = Tensor(self.tensor.shape, np.dtype(dtype))
        tensors.add_operator("CAST", [self.on_grid(None).tensor], [output])
        return self.holding(output)

    def in_order(self, order: Sequence[int]) -> "Value":
        positions = [self.position(axis) for axis in order]
        return Value(tensors.transposed(self.tensor, positions), tuple(order))

    def in_plain_order(self) -> "Value":
        return self.in_order(range(self.rank))

    def with_axis_last(self, axis: int) -> "Value":
        axis %= self.rank
        return self.in_order([*(other for other in self.order if other != axis), axis])

    def permuted(self, axes: Sequence[int]) -> "Value":
        """As by ONNX's Transpose, which costs nothing here."""
        return Value(self.tensor, tuple(list(axes).index(axis) for axis in self.order))

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """As by ONNX's Reshape. Axes that are split or merged stay where they are stored."""
        if tuple(shape) == self.shape:
            return self
        groups = _matching_axes(self.shape, shape)
        groups.sort(key=lambda group: min(map(self.position, group.old)))
        old_order = _with_unit_axes(self.rank, [axis for group in groups for axis in group.old])
        new_order = _with_unit_axes(len(shape), [axis for group in groups for axis in group.new])
        tensor = self.in_order(old_order).tensor
        return Value(tensors.reshaped(tensor, [shape[axis] for axis in new_order]), new_order)

    def with_rank(self, rank: int) -> "Value":
        """With leading axes of size 1, as broadcasting adds them."""
        return self.reshaped((1,) * (rank - self.rank) + self.shape)


class _Group(NamedTuple):
    """Neighbouring axes of an ``old`` shape, and those of a ``new`` one with the same values."""

    old: list[int]
    new: list[int]


def _matching_axes(old_shape: Sequence[int], new_shape: Sequence[int]) -> list[_Group]:
    """The smallest groups into which a reshaping falls. Axes of size 1 are in none."""
    old_axes = [axis for axis, size in enumerate(old_shape) if size > 1]
    new_axes = [axis for axis, size in enumerate(new_shape) if size > 1]
    groups = []
    while old_axes:
        group = _Group([old_axes.pop(0)], [])
        while True:
            old_size = math.prod(old_shape[axis] for axis in group.old)
            new_size = math.prod(new_shape[axis] for axis in group.new)
            if old_size == new_size:
                break
            if old_size < new_size:
                group.old.append(old_axes.pop(0))
            else:
                group.new.append(new_axes.pop(0))
        groups.append(group)
    return groups


def _with_unit_axes(rank: int, long_axes: list[int]) -> tuple[int, ...]:
    """An order of all axes, with those of size 1 first."""
    return (*(axis for axis in range(rank) if axis not in long_axes), *long_axes)


def _as_operand(data: Array, lead: Tensor) -> Tensor:
    """The constant ``data`` in the type of ``lead``, and in a shape that is quick to broadcast."""
    is_row = data.size > 1 and data.size == data.shape[-1] == lead.shape[-1]
    if is_row and data.size < _SHORT_ROW and data.ndim > 1:
        data = np.repeat(data, lead.shape[-2], axis=-2)
    if lead.grid is not None:
        return tensors.constant(data, Grid.covering(data))
    return tensors.constant(data.astype(lead.dtype))


def aligned(operands: Sequence[Value]) -> list[Value]:
    """The ``operands`` with one rank, and in the order of the largest that is no constant."""
    rank = max(operand.rank for operand in operands)
    operands = [operand.with_rank(rank) for operand in operands]
    lead = max(operands, key=lambda operand: (not operand.is_constant, math.prod(operand.shape)))
    return [operand.in_order(lead.order) for operand in operands]


def elementwise(
    name: str, *operands: Value | Array | float, grid: Grid | None = None, **options: Any
) -> Value:
    """The operator ``name`` on ``operands`` that broadcast as in ONNX, onto the ``grid``."""
    values = aligned([x if isinstance(x, Value) else Value.constant(np.array(x)) for x in operands])
    lead = next(value for value in values if not value.is_constant)
    inputs = []
    for value in values:
        data = value.tensor.data
        is_ready = data is None or value.grid is not None
        inputs.append(value.tensor if is_ready else _as_operand(np.asarray(data), lead.tensor))
    shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    return lead.holding(tensors.computed(name, inputs, shape, grid, **options))
