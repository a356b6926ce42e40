"""An ONNX graph for inputs of one shape: the nodes that are left, with constants and shapes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common as passes

from deepinv.models.litert.tensors import Array, Shape
from deepinv.models.onnx.runtime import Level, open_session

_SHAPE_READERS = ("Shape", "Size")
_SIXTH = 1 / 6  # hard-swish's slope


class FixedGraph(NamedTuple):
    """The ``nodes`` of ``graph`` that depend on its inputs' values. All else is a constant."""

    graph: ir.Graph
    nodes: list[ir.Node]
    constants: dict[ir.Value, Array]
    shapes: dict[ir.Value, Shape]


def varying_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that read more of the inputs than their shapes, or that have branches."""
    varying = {value for value in graph.inputs if not value.is_initializer()}
    nodes = []
    for node in graph:
        attributes = node.attributes.values()
        has_branches = any(attribute.type == ir.AttributeType.GRAPH for attribute in attributes)
        reads_values = node.op_type not in _SHAPE_READERS and not varying.isdisjoint(node.inputs)
        if reads_values or has_branches:
            varying.update(node.outputs)
            nodes.append(node)
    return nodes


def dequantizer_of(value: ir.Value) -> ir.Node | None:
    producer = value.producer()
    return producer if producer is not None and producer.op_type == "DequantizeLinear" else None


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads ``value``, if it is of one of these types. Any will do for none."""
    readers = [node for node in value.consumers() if node.op_type not in _SHAPE_READERS]
    if len(readers) != 1 or value.is_graph_output():
        return None
    return readers[0] if not op_types or readers[0].op_type in op_types else None


def _measured(
    model: onnx.ModelProto, inputs: Mapping[str, Array], values: list[str], shapes: list[str]
) -> tuple[list[Array], list[Array]]:
    """The ``values`` of some tensors and the ``shapes`` of others. It edits ``model``."""
    graph, shape_names = model.graph, [f"{name}/measured_shape" for name in shapes]
    for name, shape_name in zip(shapes, shape_names, strict=True):
        graph.node.append(helper.make_node("Shape", [name], [shape_name]))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, [*values, *shape_names]))
    session = open_session(model.SerializeToString(), Level.ORT_DISABLE_ALL, simulate=True)
    results = session.run(None, inputs)
    return results[: len(values)], results[len(values) :]


def _is_hard_swish(gate: ir.Node, product: ir.Node) -> bool:
    def source(value: ir.Value) -> ir.Value:  # each reader of a quantized tensor dequantizes it
        dequantizer = dequantizer_of(value)
        return value if dequantizer is None else dequantizer.inputs[0]

    slope, offset = gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
    has_same_input = source(gate.inputs[0]) in map(source, product.inputs)
    return has_same_input and bool(np.isclose(slope, _SIXTH, atol=1e-6)) and offset == 0.5


def _fuse_followers(fixed: FixedGraph) -> None:
    """Let a MatMul add its bias, and write each ``x * HardSigmoid(x)`` as a HardSwish."""
    for node in list(fixed.nodes):
        follower = sole_reader(node.outputs[0], "Add", "Mul")
        if follower is None:
            continue
        pair = node.op_type, follower.op_type
        if pair == ("HardSigmoid", "Mul") and _is_hard_swish(node, follower):
            node.op_type = "HardSwish"
        elif pair == ("MatMul", "Add") and node.inputs[1] in fixed.constants:
            biases = [value for value in follower.inputs if value in fixed.constants]
            weight = fixed.constants[node.inputs[1]]
            if weight.ndim != 2 or [fixed.constants[b].shape for b in biases] != [weight.shape[1:]]:
                continue
            node.resize_inputs(3)
            node.replace_input_with(2, biases[0])
        else:
            continue
        name = follower.outputs[0].name
        follower.outputs[0].replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        fixed.graph.remove(follower, safe=True)
        fixed.nodes.remove(follower)
        node.outputs[0].name = name


def structure_of(model: onnx.ModelProto) -> ir.Model:
    """``model`` in the order of execution, without functions or nodes that no output needs."""
    structure = ir.from_proto(model)
    passes.InlinePass()(structure)
    passes.RemoveUnusedNodesPass()(structure)
    structure.graph.sort()
    return structure


def fixed_for(model: ir.Model, inputs: Mapping[str, Array]) -> FixedGraph:
    """The graph as it is for ``inputs`` of these shapes."""
    graph = model.graph
    nodes = varying_nodes(graph)
    computed = [value for node in nodes for value in node.outputs if value.name]
    varying = {*computed, *(value for value in graph.inputs if value.name in inputs)}
    read = [value for node in nodes for value in node.inputs if value is not None]
    constants = [value for value in (*read, *graph.outputs) if value not in varying]
    for dequantizer in filter(None, map(dequantizer_of, list(constants))):
        constants.append(dequantizer.inputs[1])  # the steps of quantized weights
    stored = {value: value.const_value.numpy() for value in constants if value.is_initializer()}
    folded = list(dict.fromkeys(value for value in constants if value not in stored))
    arrays, shapes = _measured(
        ir.to_proto(model),
        inputs,
        values=[value.name for value in folded],
        shapes=[value.name for value in computed],
    )
    fixed = FixedGraph(
        graph,
        nodes,
        constants=stored | dict(zip(folded, arrays, strict=True)),
        shapes={
            value: tuple(shape.tolist()) for value, shape in zip(computed, shapes, strict=True)
        },
    )
    _fuse_followers(fixed)
    return fixed
