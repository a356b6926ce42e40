"""Describe and check a finished graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.graph import Graph, Probe
from deepinv.compression.quantization.layers import find_layers
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.errors import UserError
from deepinv.models.onnx.runtime import Level, OnnxModule
from deepinv.models.outputs.channels import channel_error
from deepinv.modules.outputs import tensors_of

_VIEWS = 8
_HARMLESS_GAP = 0.2  # a channel error, which is large where a few views give nearly one output
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_INTEGER = {"Add", "MaxPool", "AveragePool", "GlobalAveragePool"}
_NO_ARITHMETIC = {"QuantizeLinear", "DequantizeLinear", "Constant", "Shape", "Reshape", "Flatten"}
_NO_ARITHMETIC |= {"Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "Concat", "Identity"}
_NO_ARITHMETIC |= {"Split", "Expand", "Pad", "Cast", "ConstantOfShape"}


def float_operators(graph: Graph, float_tensors: set[str]) -> dict[str, str]:
    """The operators that compute on a float tensor which has not been through 8 bits."""
    producers, operators = graph.producers(), {}
    for node in graph.nodes:
        sources = [producers.get(name, onnx.NodeProto()) for name in node.input[:2]]
        is_fed = all(one.op_type == "DequantizeLinear" for one in sources)
        if node.op_type in _NO_ARITHMETIC or (is_fed and node.op_type in _LAYERS | _INTEGER):
            continue
        fusers = [one for one in sources if one.name and one.name not in operators]
        is_bias = node.op_type == "Add" and graph.constants.keys() & node.input
        if any(one.op_type in _LAYERS | {"Add"} for one in fusers) and (
            is_bias or node.op_type in ("Relu", "Clip")
        ):
            continue
        if float_tensors.intersection((*node.input, *node.output)):
            operators[node.name] = node.op_type
    return operators


def layer_errors(quantized: Graph, reference: Graph, calibration: Calibration) -> dict[str, float]:
    """The relative error of each layer's output, on views that no fit has used."""
    layers = find_layers(reference)
    names, group = [layer.output for layer in layers], calibration.world.group
    probes = [Probe(graph, names) for graph in (quantized, reference)]
    sums = torch.zeros(2, len(layers), dtype=torch.float64)
    for batch in calibration.batches("check", _VIEWS):
        outputs, expected = (probe(batch) for probe in probes)
        norms = [[np.linalg.norm(outputs[k] - expected[k]) for k in names]]
        norms.append([np.linalg.norm(expected[k]) for k in names])
        sums += torch.tensor(np.array(norms)).square()
    all_reduce_sum(sums := sums.to(calibration.world.device), group)
    errors = (sums[0] / sums[1].clamp(min=1e-60)).sqrt().tolist()
    return {layer.name: error for layer, error in zip(layers, errors, strict=True)}


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """As one batch, or as one column if their shapes differ."""
    is_alike = parts[0].ndim > 0 and len({y.shape[1:] for y in parts}) == 1
    return torch.cat([y if is_alike else y.flatten() for y in parts])


def check_file(file: bytes, reference: Graph, calibration: Calibration, *, exact: bool) -> None:
    """Compare the file in fused integer kernels with the same file run node by node.

    They round a little differently, but must be about as close to each other as to float.
    """
    batches = [calibration.views(i, "check") for i in range(0, _VIEWS, calibration.batch_size)]

    def outputs(one: bytes, level: Any = Level.ORT_ENABLE_ALL) -> list[Tensor]:
        results = map(tensors_of, map(OnnxModule(one, level, reference.feed, exact=exact), batches))
        return [_joined(parts) for parts in zip(*results, strict=True)]

    expected = outputs(reference.model().SerializeToString())
    stepwise = outputs(file, Level.ORT_DISABLE_ALL)
    gap = channel_error(outputs(file), stepwise)
    if not gap <= _HARMLESS_GAP + 2 * channel_error(stepwise, expected):
        raise UserError(f"optimising the quantized file changes its outputs by {gap:.0%}")
