"""Operators that work on each value alone: arithmetic and activation functions."""

import math
from functools import reduce

import numpy as np

from deepinv.models.litert import tensors
from deepinv.models.litert.operators.call import Call, Untranslatable
from deepinv.models.litert.operators.layers import scaled_and_shifted
from deepinv.models.litert.tensors import HIGHEST_CODE, LOWEST_CODE, Grid, Tensor
from deepinv.models.litert.values import Value, aligned, elementwise

# LiteRT's 8-bit specification fixes the grids of these outputs.
PROBABILITY_GRID = Grid(scale=1 / 256, zero=-128)
TANH_GRID = Grid(scale=1 / 128, zero=0)

_RECTIFIERS: dict[tuple[float, float], str] = {
    (0, math.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU_N1_TO_1",
}
_TAKE_A_RECTIFIER = {"ADD", "SUB", "MUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
# tanh(x * (a + b * x^2 + c * x^4)) is within 4e-5 of erf(x), by a minimax fit up to this limit.
_ERF_COEFFICIENTS = (1.1281434, 0.1040812, -0.0017865)
_ERF_LIMIT = 4.0
_FEWEST_CHANNELS = 16  # from which a depthwise convolution is faster than a MUL in integers


def unary(name: str, call: Call) -> Value:
    return elementwise(name, call.x, grid=call.grid)


def with_fixed_grid(name: str, grid: Grid, call: Call) -> Value:
    return elementwise(name, call.x, grid=grid if call.grid else None)


def folded(name: str, call: Call) -> Value:
    """An operator of two inputs, applied to all of the node's in turn."""
    return reduce(lambda x, y: elementwise(name, x, y, grid=call.grid), call.values())


def extreme(name: str, call: Call) -> Value:
    """Max or Min. In integers, its inputs must be on the grid of its output."""
    values = [value.on_grid(call.grid) for value in call.values()]
    return reduce(lambda x, y: elementwise(name, x, y, grid=call.grid), values)


def comparison(name: str, call: Call) -> Value:
    result = folded(name, call)
    result.tensor.dtype = np.dtype(bool)
    return result


def mul(call: Call) -> Value:
    x, other = sorted(aligned(call.values()), key=lambda value: value.is_constant)
    factors = other.tensor.data
    if call.grid is not None and factors is not None and factors.size >= _FEWEST_CHANNELS:
        is_by_channel = factors.size == factors.shape[-1] == x.tensor.shape[-1]
        if is_by_channel:
            return scaled_and_shifted(x, x.order[-1], factors.ravel(), 0.0, call.grid)
    return elementwise("MUL", x, other, grid=call.grid)


def _of_integers(name: str, call: Call) -> Value:
    """LiteRT divides only those of 32 bits."""
    left, right = (x if x.is_constant else x.cast(np.int32) for x in call.values())
    dtype = call.x.tensor.dtype
    return elementwise(name, left, right).cast(dtype)


def div(call: Call) -> Value:
    if call.x.tensor.dtype.kind != "f" and call.grid is None:
        return _of_integers("DIV", call)
    if call.is_constant(1):
        return elementwise("MUL", call.x, 1 / call.array(1), grid=call.grid)
    return elementwise("DIV", *(value.on_grid(None) for value in call.values()))


def mod(call: Call) -> Value:
    if call.get("fmod", 0):
        raise Untranslatable("with fmod")
    return _of_integers("FLOOR_MOD", call)


def neg(call: Call) -> Value:
    return elementwise("MUL", call.x, -1, grid=call.grid)


def mean(call: Call) -> Value:
    return elementwise("MUL", folded("ADD", call), 1 / len(call.inputs))


def pow_(call: Call) -> Value:
    if call.is_constant(1) and call.array(1).size == 1 and call.array(1).item() == 2:
        return elementwise("SQUARE", call.x).reshaped(call.shape)
    return folded("POW", call)


def reciprocal(call: Call) -> Value:
    return elementwise("DIV", 1.0, call.x)


def _with_rectifier(tensor: Tensor, rectifier: str) -> Tensor | None:
    """``tensor`` from an operator that also applies the ``rectifier``, if its producer can."""
    producer = tensor.producer
    if producer is None or producer.name not in _TAKE_A_RECTIFIER:
        return None
    if "fusedActivationFunction" in producer.options:
        return None
    options = {**producer.options, "fusedActivationFunction": rectifier}
    return tensors.computed(producer.name, producer.inputs, tensor.shape, tensor.grid, **options)


def clipped(x: Value, low: float, high: float, *, may_fuse: bool = True) -> Value:
    """``x`` within those bounds. With ``may_fuse``, nothing else needs it as it is."""
    if x.grid is not None:  # which clips it too
        low = -math.inf if x.grid.codes(low) == LOWEST_CODE else low
        high = math.inf if x.grid.codes(high) == HIGHEST_CODE else high
    rectifier = _RECTIFIERS.get((low, high))
    fused = _with_rectifier(x.tensor, rectifier) if rectifier and may_fuse else None
    if fused is not None:
        return x.holding(fused)
    if rectifier and x.grid is None and x.tensor.dtype.kind == "f":
        return elementwise(rectifier, x)
    for name, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        if math.isfinite(bound):
            x = elementwise(name, x, Value.constant(np.array(bound)).on_grid(x.grid), grid=x.grid)
    return x


def relu(call: Call) -> Value:
    return clipped(call.x.on_grid(call.grid), 0, math.inf, may_fuse=call.is_only_reader)


def clip(call: Call) -> Value:
    low, high = call.array(1, np.array(-np.inf)).item(), call.array(2, np.array(np.inf)).item()
    return clipped(call.x.on_grid(call.grid), low, high, may_fuse=call.is_only_reader)


def leaky_relu(call: Call) -> Value:
    return elementwise("LEAKY_RELU", call.x, grid=call.grid, alpha=call.get("alpha", 0.01))


def prelu(call: Call) -> Value:
    """LiteRT's takes slopes only in the shape of its input, without the batch."""
    x, slopes = aligned(call.values())
    if slopes.tensor.data is None:
        raise Untranslatable("whose slopes are not constant")
    data = slopes.tensor.data
    data = data[0] if data.ndim > 1 and len(data) == 1 else data
    if data.size == 1:
        return elementwise("LEAKY_RELU", x, grid=call.grid, alpha=data.item())
    inputs = [x.tensor, tensors.constant(data, Grid.covering(data) if call.grid else None)]
    return x.holding(tensors.computed("PRELU", inputs, x.tensor.shape, call.grid))


def elu(call: Call) -> Value:
    alpha = call.get("alpha", 1.0)
    if alpha == 1:
        return elementwise("ELU", call.x, grid=call.grid)
    x = call.x.on_grid(None)
    below_zero = elementwise("ELU", clipped(x, -math.inf, 0, may_fuse=False))
    above_zero = clipped(x, 0, math.inf, may_fuse=False)
    return elementwise("ADD", above_zero, elementwise("MUL", below_zero, alpha))


def hard_sigmoid(call: Call) -> Value:
    x, slope, offset = call.x, call.get("alpha", 0.2), call.get("beta", 0.5)
    exact_grid = None if x.grid is None else Grid(x.grid.scale * abs(slope), x.grid.zero)
    product = elementwise("MUL", x, slope, grid=exact_grid)
    return clipped(elementwise("ADD", product, offset, grid=call.grid), 0, 1)


def gelu(call: Call) -> Value:
    is_approximate = call.get("approximate", "none") == "tanh"
    return elementwise("GELU", call.x, grid=call.grid, approximate=is_approximate)


def erf(call: Call) -> Value:
    x = clipped(call.x, -_ERF_LIMIT, _ERF_LIMIT, may_fuse=False)
    square = elementwise("SQUARE", x)
    first, second, third = _ERF_COEFFICIENTS
    inner = elementwise("ADD", elementwise("MUL", square, third), second)
    polynomial = elementwise("ADD", elementwise("MUL", square, inner), first)
    return elementwise("TANH", elementwise("MUL", x, polynomial))


def softplus(call: Call) -> Value:
    """As ``relu(x) + log(1 + exp(-|x|))``, which cannot overflow."""
    decay = elementwise("EXP", elementwise("NEG", elementwise("ABS", call.x)))
    excess = elementwise("LOG", elementwise("ADD", decay, 1.0))
    return elementwise("ADD", elementwise("RELU", call.x), excess)


def mish(call: Call) -> Value:
    return elementwise("MUL", call.x, elementwise("TANH", softplus(call)))
