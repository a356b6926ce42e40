"""Write QuantizeLinear and DequantizeLinear (QDQ) nodes into a graph."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto, helper

from deepinv.compression.quantization.equalization import equalize, equalized_name
from deepinv.compression.quantization.gptq_rounding import QParams
from deepinv.compression.quantization.graph import Array, Graph, rewire
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.placement import Placement
from deepinv.compression.quantization.ranges import Grid
from deepinv.compression.quantization.targets.rules import Target


def _node(kind: str, inputs: list[str], output: str, **attributes: int) -> NodeProto:
    return helper.make_node(kind, inputs, [output], f"{output}/{kind}", **attributes)  # type: ignore[arg-type]


def quantize_activations(
    graph: Graph, placement: Placement, grids: Mapping[str, Grid], target: Target
) -> tuple[Graph, Graph]:
    """``graph`` equalised, and the same with a quantizer on each tensor that ``grids`` has."""
    grids = {name: grid for name, grid in grids.items() if name in placement.sites}
    factors = {name: one.factors.numpy() for name, one in grids.items() if one.factors is not None}
    reference = equalize(graph, factors, placement.sites)
    quantized, nodes, made = reference.copy(), [], set()
    sources = {equalized_name(name) if name in factors else name: name for name in grids}
    for node in quantized.nodes:
        for name in [one for one in dict.fromkeys(node.input) if one in sources]:
            grid, site = grids[sources[name]], placement.sites[sources[name]]
            if not site.is_shared and node.name not in placement.layers:
                continue
            scale, zero, codes = f"{name}/scale", f"{name}/zero_point", f"{name}/codes"
            if name not in made:
                made.add(name)
                quantized.constants[scale] = np.array(grid.scale, np.float32)
                quantized.constants[zero] = (
                    np.array(0, np.int8) if target.is_symmetric else np.array(grid.zero, np.uint8)
                )
                nodes.append(_node("QuantizeLinear", [name, scale, zero], codes))
            nodes.append(_node("DequantizeLinear", [codes, scale, zero], f"{name}@{node.name}"))
            rewire(node, name, f"{name}@{node.name}")
        nodes.append(node)
    quantized.nodes = nodes
    return reference, quantized


def input_scales(graph: Graph) -> dict[str, float]:
    """The step of each layer's input, for the layers whose input is quantized."""
    producers = graph.producers()
    sources = {layer.name: producers.get(layer.node.input[0]) for layer in find_layers(graph)}
    return {
        name: float(graph.constants[node.input[1]])
        for name, node in sources.items()
        if node is not None and node.op_type == "DequantizeLinear"
    }


def _dequantized(graph: Graph, name: str, scale: Array, kind: type, axis: int) -> NodeProto:
    """The node that now gives the constant ``name``, from its codes."""
    del graph.constants[name]
    graph.constants[f"{name}/scale"] = scale
    graph.constants[f"{name}/zero_point"] = np.zeros(len(scale), kind)
    inputs = [f"{name}/codes", f"{name}/scale", f"{name}/zero_point"]
    return _node("DequantizeLinear", inputs, name, axis=axis)


def _weight_nodes(layer: Layer, grid: QParams, is_folded: bool) -> list[NodeProto]:
    """4-bit codes are widened to INT8 by constant nodes, which runtimes fold as they load.

    If the layer ``is_folded``, such nodes take its codes all the way to float.
    """
    constants, name, nodes = layer.graph.constants, layer.node.input[1], []
    shape = [-1 if axis == layer.axis else 1 for axis in range(layer.weight.ndim)]
    scale = grid.scale.float().numpy().reshape(shape)
    codes = np.rint(layer.weight / scale)
    if grid.bits > 4:
        constants[f"{name}/codes"] = codes.astype(np.int8)
    else:
        zero = grid.zero.numpy().reshape(shape).astype(np.int8)
        packed = (codes + zero).astype(helper.tensor_dtype_to_np_dtype(TensorProto.UINT4))
        constants[f"{name}/packed"], constants[f"{name}/offset"] = packed, zero
        nodes.append(_node("Cast", [f"{name}/packed"], f"{name}/wide", to=TensorProto.INT8))
        nodes.append(_node("Sub", [f"{name}/wide", f"{name}/offset"], f"{name}/codes"))
    if is_folded:
        del constants[name]
        constants[f"{name}/scale"] = scale
        nodes.append(_node("Cast", [f"{name}/codes"], f"{name}/float", to=TensorProto.FLOAT))
        return [*nodes, _node("Mul", [f"{name}/float", f"{name}/scale"], name)]
    return [*nodes, _dequantized(layer.graph, name, scale.ravel(), np.int8, layer.axis)]


def quantize_weights(graph: Graph, grids: Mapping[str, QParams], target: Target) -> Graph:
    """A copy of ``graph`` that stores as codes the weights which already lie on ``grids``."""
    graph, before = graph.copy(), {}
    steps = input_scales(graph)
    for layer in find_layers(graph):
        if layer.name not in grids:
            continue
        name, has_bias_input = layer.bias_name, layer.node.op_type in ("Conv", "Gemm")
        is_folded = target.folds_float_layers and layer.name not in steps
        before[layer.name] = _weight_nodes(layer, grids[layer.name], is_folded)
        if name and has_bias_input and target.fuses_outputs and layer.name in steps:
            scale = grids[layer.name].scale.float().numpy().ravel() * np.float32(steps[layer.name])
            codes = np.rint(graph.constants[name].astype(np.float64) / scale)
            graph.constants[f"{name}/codes"] = codes.clip(-(2**30), 2**30).astype(np.int32)
            before[layer.name].append(_dequantized(graph, name, scale, np.int32, 0))
    graph.nodes = [one for node in graph.nodes for one in (*before.get(node.name, ()), node)]
    target.finish(graph)
    return graph
