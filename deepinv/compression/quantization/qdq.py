"""From a float graph to a checked QDQ model. ONNX Runtime calibrates, and places the nodes."""

import copy
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

from deepinv.compression.least_squares.views import Views
from deepinv.compression.quantization.activation_cache import ActivationCache
from deepinv.compression.quantization.gptq_rounding import QParams
from deepinv.compression.quantization.weights import Layer, find_layers, round_layer
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context
from deepinv.models.onnx_export import Level, OnnxModule, feed, quiet

_QUANTIZED = ["Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Relu", "Clip", "Concat"]
_QUANTIZED += ["MaxPool", "AveragePool", "GlobalAveragePool"]
_NO_ARITHMETIC = {"QuantizeLinear", "DequantizeLinear", "Constant", "Shape", "Reshape", "Flatten"}
_NO_ARITHMETIC |= {"Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "Concat", "Identity"}
# Signed 8-bit weights overflow in ONNX Runtime's kernels for x86 processors without VNNI.
_TYPES = {4: quantization.QuantType.QUInt4, 8: quantization.QuantType.QUInt8}


class Quantized(NamedTuple):
    """A serialised model, the bits of each layer's weights, and the operators left in float."""

    file: bytes
    bits: dict[str, int]
    in_float: dict[str, str]


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Tensor]) -> None:
        self._batches = map(feed, batches)

    def get_next(self) -> Any:
        return next(self._batches, None)


def _overrides(layer: Layer, grid: QParams) -> list[dict[str, Any]]:
    pairs = zip(grid.scale.flatten().tolist(), grid.zero.flatten().tolist(), strict=True)
    channels: list[dict[str, Any]] = [
        {"scale": np.array(scale, np.float32), "zero_point": np.array(zero, np.uint8)}
        for scale, zero in pairs
    ]
    channels[0] |= {"quant_type": _TYPES[grid.bits], "axis": layer.axis}
    return channels


def _with_qdq(
    model: onnx.ModelProto, grids: Sequence[tuple[Layer, QParams]], batches: Iterable[Tensor]
) -> onnx.ModelProto:
    with quiet(), tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "float.onnx"))
        quantization.quantize_static(
            Path(folder, "float.onnx"),
            Path(folder, "qdq.onnx"),
            _Reader(batches),
            quantization.QuantFormat.QDQ,
            op_types_to_quantize=_QUANTIZED,
            per_channel=True,
            activation_type=_TYPES[8],
            weight_type=_TYPES[8],
            extra_options={
                "TensorQuantOverrides": {k.weight.name: _overrides(k, v) for k, v in grids},
                "WeightSymmetric": True,
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],  # or logits would tie
            },
        )
        return onnx.load(Path(folder, "qdq.onnx"))


def _in_float(model: onnx.ModelProto) -> dict[str, str]:
    """The operators that compute on a float tensor which has not been through 8 bits."""
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {
        one.name for one in values if one.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    makers = {name: node.op_type for node in graph.node for name in node.output}
    return {
        node.name: node.op_type
        for node in graph.node
        if node.op_type not in _NO_ARITHMETIC
        and node.output[0] in floats
        and (node.op_type not in _QUANTIZED or makers.get(node.input[0]) != "DequantizeLinear")
    }


def quantize(
    original: onnx.ModelProto, bits: int, views: Views, images: Iterable[Tensor], world: World
) -> Quantized:
    """``views`` are shared among the ranks. ``images`` set the activations' ranges, on rank 0.

    The first and the last layer keep 8 bits: they are small, and the most sensitive.
    """
    model = copy.deepcopy(original)
    layers = list(find_layers(model))
    grids, ours, theirs = [], ActivationCache(model, views), ActivationCache(original, views)
    for index, layer in enumerate(layers):
        own = 8 if len(layers) > 2 and index in (0, len(layers) - 1) else bits
        grids.append((layer, round_layer(layer, own, ours, theirs, world)))
    result = None
    with world.sync_errors(), error_context("ONNX Runtime cannot quantize the model"):
        if world.is_main:
            qdq = _with_qdq(model, grids, images)
            _check_weights(qdq, layers)
            widths = {layer.weight.name: grid.bits for layer, grid in grids}
            result = Quantized(qdq.SerializeToString(), widths, _in_float(qdq))
    return all_gather_objects(result, world.group)[0]


def _check_weights(qdq: onnx.ModelProto, layers: Sequence[Layer]) -> None:
    """The packed codes must be the weights that were rounded, not a second rounding of them."""
    constants = {one.name: one for one in qdq.graph.initializer}
    makers = {node.output[0]: node for node in qdq.graph.node}
    nodes = {node.name: node for node in qdq.graph.node}
    for layer in layers:
        codes, scale, zero = (
            onnx.numpy_helper.to_array(constants[name]).astype(np.float32)
            for name in makers[nodes[layer.node.name].input[1]].input
        )
        wanted = np.moveaxis(onnx.numpy_helper.to_array(layer.weight), layer.axis, -1)
        if np.abs(np.moveaxis(codes, layer.axis, -1) - zero - wanted / scale).max() > 0.01:
            raise UserError(f"the packed weights of {layer.weight.name} are not the rounded ones")


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def check(model: Quantized, images: Tensor, expected: Tensor) -> float:
    """The file's error against the float logits ``expected``.

    The model in memory runs node by node, and the file in fused integer kernels. They round a
    little differently, but must be about as close to each other as to the float model.
    """
    in_memory = OnnxModule(model.file, Level.ORT_DISABLE_ALL)(images)
    runner = OnnxModule(model.file)
    reloaded = torch.cat([runner(images[:1]), *map(runner, images[1:].split(16))])
    if not (gap := logit_error(reloaded, in_memory)) <= 0.02 + 2 * logit_error(in_memory, expected):
        raise UserError(f"the file differs from the model in memory by {gap:.0%} of the logits")
    return logit_error(reloaded, expected)
