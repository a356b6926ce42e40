"""Describe and check a finished graph."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.graph import Graph, names_of, producer_of, sole_reader
from deepinv.compression.quantization.layers import LAYER_TYPES, find_layers
from deepinv.compression.quantization.placement import INTEGER_OPERATORS, after_rectifier
from deepinv.compression.quantization.probe import Probe
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.errors import UserError
from deepinv.models.onnx.runtime import Level, OnnxModule
from deepinv.models.outputs.channels import channel_error
from deepinv.modules.outputs import tensors_of

_CHECK_VIEWS = 8
# The channel error that fusing kernels may always add. It is generous, since that error is large
# if the few views give nearly the same output.
_HARMLESS_GAP = 0.2
_INTEGER_KERNELS = {*LAYER_TYPES, *INTEGER_OPERATORS, "GlobalAveragePool"}
_NO_ARITHMETIC = {
    "Cast",
    "Concat",
    "Constant",
    "ConstantOfShape",
    "DequantizeLinear",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Pad",
    "QuantizeLinear",
    "Reshape",
    "Shape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def _is_integer_kernel(node: ir.Node, operators: Collection[str]) -> bool:
    """``operators`` has the types that compute in integers if their output is quantized too."""
    if node.op_type in _INTEGER_KERNELS:
        return all(producer_of(operand, "DequantizeLinear") for operand in node.inputs[:2])
    computed = [x for x in node.inputs if x is not None and not x.is_initializer()]
    operands = computed if node.op_type in ("Concat", "Mul") else computed[:1]
    reads_integers = all(producer_of(operand, "DequantizeLinear") for operand in operands)
    writes_integers = sole_reader(after_rectifier(node.outputs[0]), "QuantizeLinear") is not None
    return node.op_type in operators and reads_integers and writes_integers


def _is_fused(node: ir.Node, graph: Graph, in_float: Collection[str]) -> bool:
    """Whether ``node`` is a bias or a rectifier that the integer kernel before it computes."""
    is_bias = node.op_type == "Add" and len(graph.constant_inputs(node)) > 0
    is_rectifier = node.op_type in ("Relu", "Clip")
    if not is_bias and not is_rectifier:
        return False
    kernels = [producer_of(operand, "Add", *LAYER_TYPES) for operand in node.inputs[:2]]
    return any(kernel is not None and kernel.name not in in_float for kernel in kernels)


def float_operators(
    graph: Graph, float_tensors: set[str], integer_operators: Collection[str]
) -> dict[str, str]:
    """The type of each node that computes in float and not in an integer kernel, by its name."""
    operators: dict[str, str] = {}
    for node in graph.nodes:
        if node.op_type in _NO_ARITHMETIC or _is_integer_kernel(node, integer_operators):
            continue
        if _is_fused(node, graph, in_float=operators):
            continue
        if float_tensors.intersection(names_of([*node.inputs, *node.outputs])):
            operators[node.name] = node.op_type
    return operators


def layer_errors(quantized: Graph, reference: Graph, calibration: Calibration) -> dict[str, float]:
    """The relative error of each layer's output, on views that no fit has used."""
    layers = find_layers(reference)
    names = [layer.output for layer in layers]
    quantized_probe, float_probe = Probe(quantized, names), Probe(reference, names)
    squares = torch.zeros(2, len(layers), dtype=torch.float64)  # of the errors, and of the outputs
    for batch in calibration.batches("check", _CHECK_VIEWS):
        outputs, expected = quantized_probe(batch), float_probe(batch)
        error_norms = [np.linalg.norm(outputs[name] - expected[name]) for name in names]
        output_norms = [np.linalg.norm(expected[name]) for name in names]
        squares += torch.tensor(np.array([error_norms, output_norms])).square()
    squares = squares.to(calibration.world.device)
    all_reduce_sum(squares, calibration.world.group)
    error_squares, output_squares = squares
    errors = (error_squares / output_squares.clamp(min=1e-60)).sqrt().tolist()
    return {layer.name: error for layer, error in zip(layers, errors, strict=True)}


def _joined(batches: Sequence[Tensor]) -> Tensor:
    """One output's ``batches`` as one batch, or as one vector if their shapes differ."""
    if batches[0].ndim > 0 and len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(list(batches))
    return torch.cat([batch.flatten() for batch in batches])


def check_file(file: bytes, reference: Graph, calibration: Calibration, *, exact: bool) -> None:
    """Compare the file in fused integer kernels with the same file run node by node.

    They round a little differently, but must be about as close to each other as to float.
    ``exact`` is as in ``open_session``.
    """
    starts = range(0, _CHECK_VIEWS, calibration.batch_size)
    batches = [calibration.views(start, "check") for start in starts]

    def outputs_of(model: bytes, level: Any) -> list[Tensor]:
        runtime = OnnxModule(model, level, reference.feed, exact=exact)
        by_batch = [tensors_of(runtime(batch)) for batch in batches]
        return [_joined(output) for output in zip(*by_batch, strict=True)]

    float_outputs = outputs_of(reference.model().SerializeToString(), Level.ORT_ENABLE_ALL)
    unfused = outputs_of(file, Level.ORT_DISABLE_ALL)
    fused = outputs_of(file, Level.ORT_ENABLE_ALL)
    gap = channel_error(fused, unfused)
    quantization_error = channel_error(unfused, float_outputs)
    is_harmless = gap <= _HARMLESS_GAP + 2 * quantization_error  # False for a NaN
    if not is_harmless:
        raise UserError(f"optimising the quantized file changes its outputs by {gap:.0%}")
