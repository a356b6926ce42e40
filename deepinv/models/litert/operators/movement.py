"""Operators that only move or pick values, and so leave an INT8 tensor on its grid."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from deepinv.models.litert import tensors
from deepinv.models.litert.operators.call import Call, Untranslatable
from deepinv.models.litert.tensors import Array, Tensor, integers, moved
from deepinv.models.litert.values import Value, aligned, elementwise


def sliced(x: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
    """The block of that ``shape``, which begins at ``starts``."""
    if tuple(shape) == x.shape:
        return x
    sizes = x.stored(shape)
    return x.holding(moved("SLICE", [x.tensor, integers(x.stored(starts)), integers(sizes)], sizes))


def taken(x: Value, axis: int, indices: Array) -> Value:
    """The entries of ``x`` along ``axis``, for a vector of ``indices``, which may be empty."""
    shape, starts = list(x.shape), [0] * x.rank
    shape[axis] = len(indices)
    starts[axis] = int(indices[0]) if len(indices) else 0
    if (np.diff(indices) == 1).all():
        return sliced(x, starts, shape)
    inputs = [x.tensor, integers(indices)]
    return x.holding(moved("GATHER", inputs, x.stored(shape), axis=x.position(axis)))


def padded(x: Value, pads: Sequence[Sequence[int]], fill: float = 0.0) -> Value:
    """``x`` with values before and after each axis."""
    if not np.any(pads):
        return x
    shape = x.stored([size + sum(pad) for size, pad in zip(x.shape, pads, strict=True)])
    inputs = [x.tensor, integers(x.stored(pads))]
    if fill == 0:
        return x.holding(moved("PAD", inputs, shape))
    filling = tensors.constant(np.array(fill, np.float32 if x.grid else x.tensor.dtype), x.grid)
    return x.holding(moved("PADV2", [*inputs, filling], shape))


def reshape(call: Call) -> Value:
    return call.x.reshaped(call.shape)


def transpose(call: Call) -> Value:
    return call.x.permuted(call.get("perm", range(call.x.rank)[::-1]))


def slice_(call: Call) -> Value:
    x, starts, ends = call.x, call.array(1), call.array(2)
    axes, steps = call.array(3, range(len(starts))), call.array(4, [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = taken(x, axis, np.arange(x.shape[axis])[start:end:step])
    return x


def split(call: Call) -> list[Value]:
    axis = call.get("axis", 0)
    ends = np.cumsum([shape[axis] for shape in call.shapes])
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    return [taken(call.x, axis, indices) for indices in parts]


def _from_the_start(indices: Value, length: int) -> Value:
    """Computed ``indices`` in INT32, without negative ones, which LiteRT does not take."""
    return elementwise("FLOOR_MOD", indices.cast(np.int32), length)


def gather(call: Call) -> Value:
    axis = call.get("axis", 0) % call.x.rank
    if call.is_constant(1):
        indices = call.array(1).ravel() % call.x.shape[axis]
        return taken(call.x, axis, indices).reshaped(call.shape)
    operands = call.x, _from_the_start(call.value(1), call.x.shape[axis])
    inputs = [operand.in_plain_order().tensor for operand in operands]
    return Value.plain(moved("GATHER", inputs, call.shape, axis=axis))


def _crossed(pairs: Array) -> tuple[Array, Array] | None:
    """The rows and the columns, if ``pairs`` has each row with each column.

    PyTorch exports an adaptive pool that way, in a table that can outgrow the weights.
    """
    for axis in range(1, pairs.ndim - 1):
        table = pairs.reshape(math.prod(pairs.shape[:axis]), -1, 2)
        rows, columns = table[:, :1, 0], table[:1, :, 1]
        if (table[..., 0] == rows).all() and (table[..., 1] == columns).all():
            return rows.ravel(), columns.ravel()
    return None


def gather_nd(call: Call) -> Value:
    if call.get("batch_dims", 0):
        raise Untranslatable("with batch_dims")
    x, indices = call.x, call.array(1)
    indices = indices % x.shape[: indices.shape[-1]]
    if indices.shape[-1] == 2 and (crossed := _crossed(indices)):
        return taken(taken(x, 0, crossed[0]), 1, crossed[1]).reshaped(call.shape)
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = np.ravel_multi_index(tuple(indices.reshape(-1, len(indexed)).T), indexed)
    return taken(x.reshaped((math.prod(indexed), *rest)), 0, rows).reshaped(call.shape)


def gather_elements(call: Call) -> Value:
    """As a Gather from all the values in one row."""
    x, axis = call.x, call.get("axis", 0) % call.x.rank
    places = np.indices(call.shape)
    places[axis] = 0
    starts, stride = np.ravel_multi_index(tuple(places), x.shape), math.prod(x.shape[axis + 1 :])
    row = x.reshaped([math.prod(x.shape)])
    if call.is_constant(1):
        indices = starts + call.array(1) % x.shape[axis] * stride
        return taken(row, 0, indices.ravel()).reshaped(call.shape)
    offsets = elementwise("MUL", _from_the_start(call.value(1), x.shape[axis]), stride)
    flat_indices = elementwise("ADD", offsets, starts).in_plain_order()
    return Value.plain(moved("GATHER", [row.tensor, flat_indices.tensor], call.shape))


def concat(call: Call) -> Value:
    parts = aligned([part.on_grid(call.grid) for part in call.values() if math.prod(part.shape)])
    first, inputs = parts[0], [part.tensor for part in parts]
    if len(parts) == 1:
        return first
    position = first.position(call.get("axis"))
    return first.holding(moved("CONCATENATION", inputs, first.stored(call.shape), axis=position))


def pad(call: Call) -> Value:
    x, mode, fill = call.x, call.get("mode", "constant"), call.array(2, np.zeros(())).item()
    pads = np.zeros((x.rank, 2), np.int64)
    pads[call.array(3, np.arange(x.rank))] = call.array(1).reshape(2, -1).T
    crops, pads = np.maximum(-pads, 0), np.maximum(pads, 0)
    x = sliced(x, crops[:, 0].tolist(), (x.shape - crops.sum(1)).tolist())
    if mode == "constant":
        # The value to fill in may lie outside the grid.
        return padded(x if fill == 0 else x.on_grid(None), pads.tolist(), fill)
    for axis, widths in enumerate(pads):
        x = taken(x, axis, np.pad(np.arange(x.shape[axis]), widths, mode))
    return x


def tile(call: Call) -> Value:
    x = call.x.with_rank(len(call.shape))
    if x.shape == call.shape:
        return x
    repeats = integers(x.stored(np.array(call.shape) // x.shape))
    return x.holding(moved("TILE", [x.tensor, repeats], x.stored(call.shape)))


def depth_to_space(call: Call) -> Value:
    batch, _, height, width = call.x.shape
    block, channels = call.get("blocksize"), call.shape[1]
    if call.get("mode", "DCR") == "DCR":
        blocks = call.x.reshaped((batch, block, block, channels, height, width))
        blocks = blocks.permuted((0, 3, 4, 1, 5, 2))
    else:
        blocks = call.x.reshaped((batch, channels, block, block, height, width))
        blocks = blocks.permuted((0, 1, 4, 2, 5, 3))
    return blocks.reshaped(call.shape)


def space_to_depth(call: Call) -> Value:
    batch, _, height, width = call.shape
    block, channels = call.get("blocksize"), call.x.shape[1]
    blocks = call.x.reshaped((batch, channels, height, block, width, block))
    return blocks.permuted((0, 3, 5, 1, 2, 4)).reshaped(call.shape)


def cast(call: Call) -> Value:
    x, dtype = call.x, helper.tensor_dtype_to_np_dtype(call.get("to"))
    if dtype.kind not in "biuf":
        raise Untranslatable(f"to {dtype}")
    return x.cast(dtype)


def where(call: Call) -> Value:
    operands = aligned(call.values())
    shape = operands[0].stored(call.shape)
    output = Tensor(tuple(shape), operands[1].tensor.dtype)
    tensors.add_operator("SELECT_V2", [operand.tensor for operand in operands], [output])
    return operands[0].holding(output)


def extreme_index(name: str, call: Call) -> Value:
    """ArgMax or ArgMin."""
    if call.get("select_last_index", 0):
        raise Untranslatable("with select_last_index")
    x, position = call.x, call.x.position(call.get("axis", 0))
    before, after = x.tensor.shape[:position], x.tensor.shape[position + 1 :]
    output = Tensor((*before, *after), np.dtype(np.int64))
    tensors.add_operator(name, [x.tensor, integers([position])], [output], outputType="INT64")
    return x.holding(tensors.reshaped(output, (*before, 1, *after))).reshaped(call.shape)


def top_k(call: Call) -> list[Value]:
    if not call.get("largest", 1):
        raise Untranslatable("for the smallest values")
    x = call.x.with_axis_last(call.get("axis", -1))
    shape = tuple(x.stored(call.shape))
    largest, indices = Tensor(shape, x.tensor.dtype), Tensor(shape, np.dtype(np.int32))
    tensors.add_operator("TOPK_V2", [x.tensor, integers(shape[-1])], [largest, indices])
    return [x.holding(largest), x.holding(indices).cast(np.int64)]
