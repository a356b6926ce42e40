"""The tensors and operators of a ``.tflite`` file. A tensor knows the operator that writes it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT = np.dtype(np.float32)
INT8 = np.dtype(np.int8)
LOWEST_CODE = -128
HIGHEST_CODE = 127

_positions = itertools.count()


class Grid(NamedTuple):
    """The real numbers ``(code - zero) * scale`` that the codes of an INT8 tensor stand for."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, values: Array) -> "Grid":
        """The finest grid that has zero, and reaches all the ``values``."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        scale = float(np.float32((high - low) / (HIGHEST_CODE - LOWEST_CODE))) or 1.0
        return cls(scale, LOWEST_CODE - round(low / scale))

    def codes(self, values: Array | float) -> Array:
        codes = np.rint(np.asarray(values, np.float64) / self.scale) + self.zero
        return np.asarray(codes.clip(LOWEST_CODE, HIGHEST_CODE), INT8)


class ChannelScales(NamedTuple):
    """The step of each output channel of a layer's weights or bias, whose zero point is 0."""

    scales: Array
    axis: int


@dataclass(eq=False)
class Tensor:
    """An input of the file, a constant with ``data``, or an output of its ``producer``."""

    shape: Shape
    dtype: np.dtype[Any]
    grid: Grid | None = None
    channel_scales: ChannelScales | None = None
    data: Array | None = None
    producer: "Operator | None" = None
    # The results of the conversions of this tensor, so that each is in the file only once.
    converted: dict[Any, "Tensor"] = field(default_factory=dict)


@dataclass(eq=False)
class Operator:
    """``name`` is that of a builtin operator, and ``options`` are fields of its options table."""

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any]
    position: int = field(default_factory=lambda: next(_positions))  # after those of its inputs


def constant(data: Array, grid: Grid | None = None) -> Tensor:
    """A constant, which is rounded to the ``grid`` if it has one."""
    data = data if grid is None else grid.codes(data)
    return Tensor(data.shape, data.dtype, grid, data=data)


def integers(numbers: Any) -> Tensor:
    """A constant with sizes, axes or indices."""
    return constant(np.array(numbers, np.int32))


def add_operator(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any
) -> None:
    operator = Operator(name, inputs, outputs, options)
    for output in outputs:
        output.producer = operator


def computed(
    name: str, inputs: Sequence[Tensor], shape: Sequence[int], grid: Grid | None, **options: Any
) -> Tensor:
    """The result of an operator: INT8 on the ``grid``, or else of the type of its first input."""
    output = Tensor(tuple(shape), inputs[0].dtype if grid is None else INT8, grid)
    add_operator(name, inputs, [output], **options)
    return output


def moved(name: str, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any) -> Tensor:
    """The result of an operator that only moves or picks the values of its first input."""
    return computed(name, inputs, shape, inputs[0].grid, **options)


def on_grid(tensor: Tensor, grid: Grid | None) -> Tensor:
    """``tensor`` quantized to the ``grid``, or without one, dequantized."""
    if tensor.grid == grid:
        return tensor
    if grid not in tensor.converted:
        output = Tensor(tensor.shape, FLOAT if grid is None else INT8, grid)
        add_operator("DEQUANTIZE" if grid is None else "QUANTIZE", [tensor], [output])
        tensor.converted[grid] = output
    return tensor.converted[grid]


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if tensor.data is not None:
        return Tensor(shape, tensor.dtype, tensor.grid, data=tensor.data.reshape(shape))
    if tensor.shape != shape and tensor.producer and tensor.producer.name == "RESHAPE":
        tensor = tensor.producer.inputs[0]
    if tensor.shape == shape:
        return tensor
    key = "RESHAPE", shape
    if key not in tensor.converted:
        tensor.converted[key] = moved("RESHAPE", [tensor, integers(shape)], shape)
    return tensor.converted[key]


def transposed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    shape = tuple(tensor.shape[axis] for axis in axes)
    if tensor.data is not None:
        return Tensor(shape, tensor.dtype, tensor.grid, data=tensor.data.transpose(axes))
    long_axes = [axis for axis in axes if tensor.shape[axis] > 1]
    if long_axes == sorted(long_axes):  # no value changes its place
        return reshaped(tensor, shape)
    key = "TRANSPOSE", tuple(axes)
    if key not in tensor.converted:
        tensor.converted[key] = moved("TRANSPOSE", [tensor, integers(axes)], shape)
    return tensor.converted[key]
