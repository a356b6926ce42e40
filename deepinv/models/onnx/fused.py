"""Spell out the fused operators that ONNX Runtime's optimiser leaves in the files it saves."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deepinv.errors import UserError
from deepinv.models.onnx.opsets import all_graphs, describe

_RUNTIME_DOMAIN = "com.microsoft"
_LAYOUT_DOMAINS = {"com.microsoft.nchwc", "com.ms.internal.nhwc"}
_LAYOUT_OPERATORS = {"NhwcConv", "NhwcFusedConv"}
_PARAMETER_NAMES = ("alpha", "beta")  # of LeakyRelu and HardSigmoid, in the order they are fused
_CLIP_INPUTS_OPSET = 11  # from here on, Clip's bounds are inputs
_QUICK_GELU_ALPHA = 1.702  # the operator's default


def _options(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _constant(tape: ir.tape.Tape, number: float, like: ir.Node) -> ir.Value:
    """In the type of the node's weights, or of its input."""
    types = [value.dtype for value in like.inputs if value is not None and value.dtype]
    dtype = types[0].numpy() if types else np.float32
    return tape.op("Constant", [], {"value": ir.tensor(np.array(number, dtype))})


def _conv(tape: ir.tape.Tape, node: ir.Node, opset: int) -> ir.Value:
    options = _options(node)
    activation = options.pop("activation", None)
    parameters = list(options.pop("activation_params", ()))
    y = tape.op("Conv", node.inputs[:3], options, name=node.name)
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        y = tape.op("Add", [y, node.inputs[3]])
    if activation is None:
        return y
    if activation != "Clip":
        return tape.op(activation, [y], dict(zip(_PARAMETER_NAMES, parameters, strict=False)))
    if opset < _CLIP_INPUTS_OPSET:
        return tape.op("Clip", [y], {"min": parameters[0], "max": parameters[1]})
    return tape.op("Clip", [y, *(_constant(tape, bound, node) for bound in parameters)])


def _gemm(tape: ir.tape.Tape, node: ir.Node, opset: int) -> ir.Value:
    options = _options(node)
    activation = options.pop("activation")
    names = [name for name in options if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): options.pop(name) for name in names}
    y = tape.op("Gemm", node.inputs, options, name=node.name)
    return tape.op(activation, [y], parameters)


def _matmul(tape: ir.tape.Tape, node: ir.Node, opset: int) -> ir.Value | None:
    """One that transposes stays: it multiplies two activations, as attention does."""
    options = _options(node)
    alpha = options.pop("alpha", 1.0)
    if any(options.values()):
        return None
    y = tape.op("MatMul", node.inputs, name=node.name)
    return tape.op("Mul", [y, _constant(tape, alpha, node)])


def _quick_gelu(tape: ir.tape.Tape, node: ir.Node, opset: int) -> ir.Value:
    x, alpha = node.inputs[0], _options(node).get("alpha", _QUICK_GELU_ALPHA)
    scaled = x if alpha == 1 else tape.op("Mul", [x, _constant(tape, alpha, node)])
    return tape.op("Mul", [x, tape.op("Sigmoid", [scaled])])


_SPELLINGS: dict[str, Callable[[ir.tape.Tape, ir.Node, int], ir.Value | None]] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "QuickGelu": _quick_gelu,
}


def unfused(model: onnx.ModelProto) -> onnx.ModelProto:
    """``model`` with standard operators for its fused layers, or itself if it has none."""
    domains = {node.domain for graph in all_graphs(model.graph) for node in graph.node}
    if _RUNTIME_DOMAIN not in domains:
        return model
    plain = ir.from_proto(model)
    for node in list(plain.graph.all_nodes()):
        if node.domain != _RUNTIME_DOMAIN or node.op_type not in _SPELLINGS:
            continue
        tape = ir.tape.Tape()
        output = _SPELLINGS[node.op_type](tape, node, plain.opset_imports[""])
        if output is not None and node.graph is not None:
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], tape.nodes, node.outputs, [output]
            )
    passes.NameFixPass()(plain)
    return ir.to_proto(plain)


def check_convolutions(model: onnx.ModelProto) -> None:
    """Refuse to quantize a graph whose convolutions are out of the quantizer's reach."""
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    for node in nodes:
        if node.domain in _LAYOUT_DOMAINS or node.op_type in _LAYOUT_OPERATORS:
            raise UserError(
                "ONNX Runtime's optimiser saved this file in a layout for one kind of processor, "
                f"which cannot be quantized: it has {describe(node)} of the domain {node.domain}. "
                "Give the file from before that optimisation, or one saved at the level "
                "ORT_ENABLE_EXTENDED or below"
            )
    convolutions = [node for node in nodes if "Conv" in node.op_type]
    if convolutions and not any("Conv" in n.op_type and not n.domain for n in model.graph.node):
        raise UserError(
            f"none of its convolutions can be quantized: {describe(convolutions[0])} is no "
            "standard operator, or lies inside an If, Loop or Scan node"
        )
