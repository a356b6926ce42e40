"""Convolutions and matrix products.

A layer whose input, weights and output are all quantized computes in integers. If its output is
not, LiteRT quantizes its input anew for each image, and gives a float result. Otherwise its weights
are stored as they are, and become float as the file loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepinv.models.litert import tensors
from deepinv.models.litert.operators.call import Call, Constant
from deepinv.models.litert.operators.movement import padded, sliced
from deepinv.models.litert.operators.windows import Window, as_map
from deepinv.models.litert.tensors import FLOAT, Array, ChannelScales, Grid, Tensor, computed
from deepinv.models.litert.values import NHWC, Value, elementwise

_MAX_BIAS_CODE = 2**30  # leaves room in INT32 for the sum of the products


class Weights(NamedTuple):
    """Real ``values`` with the outputs on axis 0, their ``steps`` if any, and the ``bias``."""

    values: Array
    steps: Array | None  # for each output
    bias: Array

    @classmethod
    def of(cls, call: Call, rearrange: Callable[[Array], Array]) -> "Weights":
        """The node's inputs 1 and 2. ``rearrange`` puts the weights in LiteRT's layout."""
        weight = call.constant(1)
        values, steps = rearrange(weight.values), None
        if weight.steps is not None:
            all_steps = rearrange(np.broadcast_to(weight.steps, weight.values.shape))
            steps = all_steps.max(axis=tuple(range(1, values.ndim)))
        return cls(values, steps, call.array(2, np.zeros(len(values), FLOAT)))

    @classmethod
    def uniform(cls, kernel: Sequence[int], gains: Array, bias: Array) -> "Weights":
        """Those of a depthwise layer with one weight for each channel, which INT8 holds exactly."""
        values = np.broadcast_to(gains.reshape(-1, 1, 1, 1), (len(gains), *kernel, 1))
        steps = np.where(gains == 0, 1, np.abs(gains)) / tensors.HIGHEST_CODE
        return cls(values.astype(FLOAT), steps, bias)

    def stored(self, output_axis: int) -> Tensor:
        """The weights as the file holds them, with the outputs on another axis."""
        if self.steps is None:
            return tensors.constant(self.values.swapaxes(0, output_axis))
        codes = np.rint(self.values.T / self.steps).T.astype(np.int8)
        tensor = tensors.constant(codes.swapaxes(0, output_axis))
        tensor.channel_scales = ChannelScales(self.steps, output_axis)
        return tensor

    def in_float(self, output_axis: int) -> Tensor:
        stored = self.stored(output_axis)
        if self.steps is None:
            return stored
        dequantized = Tensor(stored.shape, FLOAT)
        tensors.add_operator("DEQUANTIZE", [stored], [dequantized])
        return dequantized

    def integer_bias(self, input_grid: Grid) -> Tensor:
        assert self.steps is not None
        scales = self.steps.astype(FLOAT) * np.float32(input_grid.scale)
        codes = np.rint(self.bias.astype(np.float64) / scales).clip(-_MAX_BIAS_CODE, _MAX_BIAS_CODE)
        tensor = tensors.constant(codes.astype(np.int32))
        tensor.channel_scales = ChannelScales(scales, 0)
        return tensor


def _unrounded(x: Value) -> Value:
    """``x`` in float, as it was before any quantizer that has just rounded it."""
    producer = x.tensor.producer
    if producer is not None and producer.name == "QUANTIZE":
        x = x.holding(producer.inputs[0])
    return x.on_grid(None)


class _Operands(NamedTuple):
    """A layer's input, its weights and bias as tensors, and the grid of its output."""

    x: Value
    parameters: list[Tensor]
    grid: Grid | None


def _operands(
    x: Value, weights: Weights, grid: Grid | None, *, output_axis: int = 0, is_dense: bool
) -> _Operands:
    """Only a layer that ``is_dense`` has a fast kernel that quantizes its own input."""
    float_bias = tensors.constant(weights.bias.astype(FLOAT))
    if x.grid is not None and weights.steps is not None:
        if grid is not None:
            return _Operands(x, [weights.stored(output_axis), weights.integer_bias(x.grid)], grid)
        if is_dense:
            return _Operands(_unrounded(x), [weights.stored(output_axis), float_bias], None)
    return _Operands(x.on_grid(None), [weights.in_float(output_axis), float_bias], None)


def convolved(x: Value, weights: Weights, window: Window, grid: Grid | None) -> Value:
    """The convolution of a map. The weights are (outputs, height, width, inputs of a group)."""
    outputs, _, _, group_inputs = weights.values.shape
    channels = x.shape[1]
    options: dict[str, Any] = {
        "dilationHFactor": window.dilations[0],
        "dilationWFactor": window.dilations[1],
    }
    if group_inputs == 1 and channels > 1:
        name, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", outputs // channels
        operands = _operands(x, weights, grid, output_axis=3, is_dense=False)
    else:
        name = "CONV_2D"
        operands = _operands(x, weights, grid, is_dense=group_inputs == channels)
    source, window_options = window.applied_to(operands.x)
    shape = (x.shape[0], *window.output_size(x), outputs)
    inputs = [source.tensor, *operands.parameters]
    return Value(computed(name, inputs, shape, operands.grid, **options, **window_options), NHWC)


def scaled_and_shifted(x: Value, axis: int, gain: Any, shift: Any, grid: Grid | None) -> Value:
    """``x * gain + shift``, for numbers or for vectors along ``axis``.

    In integers it is a depthwise convolution, which is exact for every channel and rounds once.
    """
    channels = x.shape[axis]
    if grid is None:
        shape = [1] * x.rank
        shape[axis] = -1
        product = elementwise("MUL", x, np.reshape(gain, shape))
        return elementwise("ADD", product, np.reshape(shift, shape))
    x = x.with_axis_last(axis)
    map_shape = x.tensor.shape
    if x.rank != 4:
        map_shape = (1, 1, math.prod(x.shape) // channels, channels)
    source = Value(tensors.reshaped(x.tensor, map_shape), NHWC)
    gains, shifts = np.broadcast_to(gain, channels), np.broadcast_to(shift, channels)
    result = convolved(source, Weights.uniform((1, 1), gains, shifts), Window((1, 1)), grid)
    return x.holding(tensors.reshaped(result.tensor, x.tensor.shape))


def _as_filters(weight: Array) -> Array:
    """From ONNX's (outputs, inputs, [height,] width) to (outputs, height, width, inputs)."""
    return (weight[:, :, None] if weight.ndim == 3 else weight).transpose(NHWC)


def conv(call: Call) -> Value:
    x = as_map(call.x)
    window = Window.of(call, kernel=call.array(1).shape[2:])
    return convolved(x, Weights.of(call, _as_filters), window, call.grid).reshaped(call.shape)


def _spread(x: Value, strides: Sequence[int]) -> Value:
    """``x`` with ``stride - 1`` zeros after each row and each column."""
    for axis, stride in enumerate(strides, start=2):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        # The new axis is stored just after the one that it spreads.
        position = x.position(axis) + 1
        order = [other + (other > axis) for other in x.order]
        order.insert(position, axis + 1)
        pads = [(0, 0)] * len(order)
        pads[axis + 1] = (0, stride - 1)
        x = padded(x.reshaped((*before, size, 1, *after)).in_order(order), pads)
        x = x.reshaped((*before, size * stride, *after))
    return x


def _crop(call: Call, window: Window, excess: Array) -> Array:
    """The rows and columns that a transposed convolution drops before its output begins.

    Its full result is larger than its output by ``excess``.
    """
    auto_pad = call.get("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME") and not call.get("output_shape"):
        return np.array(window.pads)[:, 0]
    output_padding = (0, 0, *call.get("output_padding", ()))[-2:]
    total = np.maximum(excess + output_padding, 0)
    return np.asarray(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)


def conv_transpose(call: Call) -> Value:
    x, groups = as_map(call.x), call.get("group", 1)
    window = Window.of(call, kernel=call.array(1).shape[2:])

    def as_filters(weight: Array) -> Array:
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return _as_filters(by_group.reshape(-1, *by_group.shape[2:]))

    weights = Weights.of(call, as_filters)
    batch, outputs = call.shape[:2]
    size = np.array((1, *call.shape[2:])[-2:])
    strides, reach = np.array(window.strides), np.array(window.extents) - 1
    full_size = (np.array(x.shape[2:]) - 1) * strides + reach + 1
    crop = _crop(call, window, excess=full_size - size)
    is_native = groups == 1 and window.dilations == (1, 1) and (crop + size <= full_size).all()
    if is_native and (reach + 1 >= strides).all():
        source, (weight, bias), grid = _operands(x, weights, call.grid, is_dense=False)
        shape = (batch, *full_size.tolist(), outputs)
        inputs = [tensors.integers(shape), weight, source.in_order(NHWC).tensor, bias]
        full = Tensor(shape, source.tensor.dtype, grid)
        options = {"padding": "VALID", "strideH": window.strides[0], "strideW": window.strides[1]}
        tensors.add_operator("TRANSPOSE_CONV", inputs, [full], **options)
        result = Value(full, NHWC)
    else:  # an ordinary convolution with mirrored filters, over the input with zeros in between
        spread = _spread(x, window.strides)
        after = np.maximum(crop + size - spread.shape[2:], 0)
        pads = tuple(zip(reach.tolist(), after.tolist(), strict=True))
        mirrored = weights._replace(values=weights.values[:, ::-1, ::-1])
        result = convolved(spread, mirrored, window._replace(strides=(1, 1), pads=pads), call.grid)
    cropped = sliced(result, [0, 0, *crop.tolist()], [batch, outputs, *size.tolist()])
    return cropped.reshaped(call.shape)


def _linear(x: Value, weights: Weights, grid: Grid | None) -> Value:
    operands = _operands(x, weights, grid, is_dense=True)
    source = operands.x.with_axis_last(-1)
    output = computed(
        "FULLY_CONNECTED",
        [source.tensor, *operands.parameters],
        (*source.tensor.shape[:-1], len(weights.values)),
        operands.grid,
        keepNumDims=True,
        asymmetricQuantizeInputs=True,
    )
    return source.holding(output)


def _product(left: Value, right: Value, grid: Grid | None) -> Value:
    """The product of two stacks of matrices."""
    if left.grid is None or right.grid is None or grid is None:
        left, right, grid = left.on_grid(None), right.on_grid(None), None
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*stack, left.shape[-2], right.shape[-1])
    inputs = [operand.with_rank(len(shape)).in_plain_order().tensor for operand in (left, right)]
    return Value.plain(computed("BATCH_MATMUL", inputs, shape, grid))


def mat_mul(call: Call) -> Value:
    """It may have a bias as a third input, which ONNX's has not."""
    left, right = call.x.with_rank(max(call.x.rank, 2)), call.value(1)
    if call.is_constant(1) and right.rank == 2:
        return _linear(left, Weights.of(call, np.transpose), call.grid).reshaped(call.shape)
    if right.rank == 1:
        right = right.reshaped((*right.shape, 1))
    return _product(left, right, call.grid).reshaped(call.shape)


def gemm(call: Call) -> Value:
    left = call.x.permuted((1, 0)) if call.get("transA", 0) else call.x
    is_transposed, alpha, beta = call.get("transB", 0), call.get("alpha", 1), call.get("beta", 1)
    addend = call.inputs[2] if call.has(2) else Constant(np.zeros(1, FLOAT))
    is_row = isinstance(addend, Constant) and addend.values.shape[:-1] in ((), (1,))
    if call.is_constant(1) and isinstance(addend, Constant) and is_row and alpha == 1:
        weights = Weights.of(call, np.asarray if is_transposed else np.transpose)
        bias = np.broadcast_to(beta * addend.values.ravel(), call.shape[1])
        return _linear(left, weights._replace(bias=bias), call.grid)
    right = call.value(1).permuted((1, 0)) if is_transposed else call.value(1)
    product = elementwise("MUL", _product(left, right, None), alpha)
    if not call.has(2):
        return product
    if call.is_constant(2):
        return elementwise("ADD", product, beta * call.array(2))
    return elementwise("ADD", product, elementwise("MUL", call.value(2).on_grid(None), beta))
