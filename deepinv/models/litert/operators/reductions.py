"""Operators that combine the values along some axes: reductions and normalisations."""

from collections.abc import Iterable

import numpy as np

from deepinv.models.litert.operators.arithmetic import PROBABILITY_GRID
from deepinv.models.litert.operators.call import Call, Untranslatable
from deepinv.models.litert.operators.layers import scaled_and_shifted
from deepinv.models.litert.tensors import Grid, computed, integers
from deepinv.models.litert.values import Value, elementwise

_EPSILON = 1e-5  # ONNX's default in all its normalisations


def _reduced(name: str, x: Value, axes: Iterable[int], grid: Grid | None = None) -> Value:
    """The reduction over ``axes``, which remain with a size of 1."""
    positions = sorted(map(x.position, axes))
    shape = [1 if position in positions else size for position, size in enumerate(x.tensor.shape)]
    if name in ("REDUCE_MAX", "REDUCE_MIN"):  # which only pick values
        grid = x.grid
    return x.holding(computed(name, [x.tensor, integers(positions)], shape, grid, keepDims=True))


def _axes(call: Call) -> list[int]:
    axes = list(call.array(1, ()))
    if not axes and call.get("noop_with_empty_axes", 0):
        raise Untranslatable("over no axes")
    return axes or list(range(call.x.rank))


def reduce(name: str, call: Call) -> Value:
    return _reduced(name, call.x, _axes(call), call.grid).reshaped(call.shape)


def global_pool(name: str, call: Call) -> Value:
    return _reduced(name, call.x, range(2, call.x.rank), call.grid)


def _length(x: Value, axes: Iterable[int]) -> Value:
    return elementwise("SQRT", _reduced("SUM", elementwise("SQUARE", x), axes))


def reduce_l2(call: Call) -> Value:
    return _length(call.x, _axes(call)).reshaped(call.shape)


def lp_normalization(call: Call) -> Value:
    x, axes = call.x, [call.get("axis", -1)]
    if call.get("p", 2) == 2:
        norm = _length(x, axes)
    else:
        norm = _reduced("SUM", elementwise("ABS", x), axes)
    return elementwise("DIV", x, elementwise("MAXIMUM", norm, float(np.finfo(np.float32).tiny)))


def softmax(call: Call) -> Value:
    x = call.x.with_axis_last(call.get("axis", -1))
    return elementwise("SOFTMAX", x, grid=PROBABILITY_GRID if call.grid else None, beta=1.0)


def log_softmax(call: Call) -> Value:
    return elementwise("LOG_SOFTMAX", call.x.with_axis_last(call.get("axis", -1)))


def batch_normalization(call: Call) -> Value:
    weight, bias, mean, variance = (call.array(index) for index in range(1, 5))
    gain = weight / np.sqrt(variance + call.get("epsilon", _EPSILON))
    return scaled_and_shifted(call.x, 1, gain, bias - mean * gain, call.grid)


def _standardized(call: Call, axes: range) -> Value:
    centred = elementwise("SUB", call.x, _reduced("MEAN", call.x, axes))
    variance = _reduced("MEAN", elementwise("SQUARE", centred), axes)
    factor = elementwise("RSQRT", elementwise("ADD", variance, call.get("epsilon", _EPSILON)))
    return elementwise("MUL", centred, factor)


def layer_normalization(call: Call) -> Value:
    if len(call.shapes) > 1:
        raise Untranslatable("that returns its statistics")
    axes = range(call.get("axis", -1) % call.x.rank, call.x.rank)
    scaled = elementwise("MUL", _standardized(call, axes), call.value(1))
    return elementwise("ADD", scaled, call.value(2)) if call.has(2) else scaled


def instance_normalization(call: Call) -> Value:
    standardized = _standardized(call, range(2, call.x.rank))
    return scaled_and_shifted(standardized, 1, call.array(1), call.array(2), None)


def lrn(call: Call) -> Value:
    size = call.get("size")
    if size % 2 == 0 or call.x.rank != 4:
        raise Untranslatable("of an even size, or not on a map")
    return elementwise(
        "LOCAL_RESPONSE_NORMALIZATION",
        call.x.with_axis_last(1),
        radius=size // 2,
        bias=call.get("bias", 1.0),
        alpha=call.get("alpha", 1e-4) / size,
        beta=call.get("beta", 0.75),
    )
