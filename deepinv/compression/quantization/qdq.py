"""Write QuantizeLinear and DequantizeLinear (QDQ) nodes into a graph."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper

from deepinv.compression.quantization.equalization import equalize, equalized_name
from deepinv.compression.quantization.gptq_rounding import WeightGrid
from deepinv.compression.quantization.graph import Array, Graph, new_node, producer_of, rewire
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.placement import Placement
from deepinv.compression.quantization.ranges import Grid
from deepinv.compression.quantization.targets.rules import Target

_UINT4 = helper.tensor_dtype_to_np_dtype(TensorProto.UINT4)
_MAX_BIAS_CODE = 2**30  # leaves room in INT32 for the sum of the products


def equalize_for(graph: Graph, placement: Placement, grids: Mapping[str, Grid]) -> Graph:
    """A copy of ``graph`` in which each site is divided by the factors of its grid."""
    factors = {
        name: grid.factors.numpy()
        for name, grid in grids.items()
        if name in placement.sites and grid.factors is not None
    }
    return equalize(graph, factors, placement.sites)


def _quantizer(graph: Graph, tensor: ir.Value, grid: Grid, target: Target) -> ir.Node:
    zero = np.array(0, np.int8) if target.is_symmetric else np.array(grid.zero, np.uint8)
    scale = graph.set_constant(f"{tensor.name}/scale", np.array(grid.scale, np.float32))
    zero_point = graph.set_constant(f"{tensor.name}/zero_point", zero)
    return new_node("QuantizeLinear", [tensor, scale, zero_point], f"{tensor.name}/codes")


def insert_quantizers(
    graph: Graph, placement: Placement, grids: Mapping[str, Grid], target: Target
) -> None:
    """Quantize each site that ``grids`` has, in a ``graph`` that is equalised for them.

    A site gets one QuantizeLinear, and a DequantizeLinear for each reader.
    """
    tensors = graph.tensors()
    site_of: dict[ir.Value, str] = {}
    for name, grid in grids.items():
        tensor_name = name if grid.factors is None else equalized_name(name)
        # A gate has a restored input only if its stream is equalised.
        if name in placement.sites and tensor_name in tensors:
            site_of[tensors[tensor_name]] = name

    quantizers: dict[ir.Value, ir.Node] = {}
    for node in list(graph.nodes):
        for tensor in dict.fromkeys(node.inputs):
            if tensor not in site_of:
                continue
            site = site_of[tensor]
            if not placement.sites[site].is_shared and node.name not in placement.layers:
                continue
            if tensor not in quantizers:
                quantizers[tensor] = _quantizer(graph, tensor, grids[site], target)
                graph.nodes.insert_before(node, quantizers[tensor])
            (codes,) = quantizers[tensor].outputs
            _, scale, zero_point = quantizers[tensor].inputs
            output = f"{tensor.name}@{node.name}"
            dequantizer = new_node("DequantizeLinear", [codes, scale, zero_point], output)
            graph.nodes.insert_before(node, dequantizer)
            rewire(node, tensor, dequantizer.outputs[0])


def input_step(layer: Layer) -> float | None:
    """The step of the layer's input, if that is quantized."""
    dequantizer = producer_of(layer.node.inputs[0], "DequantizeLinear")
    if dequantizer is None:
        return None
    return float(layer.graph.constants[dequantizer.inputs[1].name])


def _add_before(
    layer: Layer, op_type: str, inputs: list[ir.Value], output: str, **attributes: int
) -> ir.Node:
    """Insert a new node just before the layer's."""
    node = new_node(op_type, inputs, output, name=None, **attributes)
    layer.graph.nodes.insert_before(layer.node, node)
    return node


def _dequantize(
    layer: Layer, name: str, codes: ir.Value, scale: Array, dtype: type, axis: int
) -> None:
    """Let a DequantizeLinear give the layer its constant ``name``, from ``codes`` of ``dtype``."""
    graph = layer.graph
    inputs = [
        codes,
        graph.set_constant(f"{name}/scale", scale),
        graph.set_constant(f"{name}/zero_point", np.zeros(len(scale), dtype)),
    ]
    graph.replace_constant_by(_add_before(layer, "DequantizeLinear", inputs, name, axis=axis))


def _weight_codes(layer: Layer, grid: WeightGrid, scale: Array) -> ir.Value:
    """The weights in INT8. 4-bit ones are widened by nodes that a runtime folds as it loads."""
    graph, name = layer.graph, layer.weight_name
    codes = np.rint(layer.weight / scale)
    if grid.bits > 4:
        return graph.set_constant(f"{name}/codes", codes.astype(np.int8))
    zero = grid.zero.numpy().reshape(scale.shape).astype(np.int8)
    packed = graph.set_constant(f"{name}/packed", (codes + zero).astype(_UINT4))
    offset = graph.set_constant(f"{name}/offset", zero)
    (wide,) = _add_before(layer, "Cast", [packed], f"{name}/wide", to=TensorProto.INT8).outputs
    return _add_before(layer, "Sub", [wide, offset], f"{name}/codes").outputs[0]


def _store_weight(layer: Layer, grid: WeightGrid, *, loads_as_float: bool) -> None:
    """Replace the layer's float weights by their codes, and by the nodes that restore them."""
    graph, name, axis = layer.graph, layer.weight_name, layer.output_axis
    scale_shape = [1] * layer.weight.ndim
    scale_shape[axis] = -1
    scale = grid.scale.float().numpy().reshape(scale_shape)
    codes = _weight_codes(layer, grid, scale)
    if loads_as_float:  # a runtime folds a Cast and a Mul, but never a DequantizeLinear
        cast = _add_before(layer, "Cast", [codes], f"{name}/float", to=TensorProto.FLOAT)
        factors = [cast.outputs[0], graph.set_constant(f"{name}/scale", scale)]
        graph.replace_constant_by(_add_before(layer, "Mul", factors, name))
    else:
        _dequantize(layer, name, codes, scale.ravel(), dtype=np.int8, axis=axis)


def _store_bias(layer: Layer, name: str, scale: Array) -> None:
    """Replace the layer's float bias ``name`` by INT32 codes, in steps of ``scale``."""
    codes = np.rint(layer.graph.constants[name].astype(np.float64) / scale)
    codes = codes.clip(-_MAX_BIAS_CODE, _MAX_BIAS_CODE).astype(np.int32)
    constant = layer.graph.set_constant(f"{name}/codes", codes)
    _dequantize(layer, name, constant, scale, dtype=np.int32, axis=0)


def quantize_weights(graph: Graph, grids: Mapping[str, WeightGrid], target: Target) -> Graph:
    """A copy of ``graph`` that stores as codes the weights which already lie on ``grids``."""
    graph = graph.copy()
    for layer in find_layers(graph):
        if layer.name not in grids:
            continue
        grid = grids[layer.name]
        step = input_step(layer)
        _store_weight(layer, grid, loads_as_float=target.folds_float_layers and step is None)
        fuses_bias = target.fuses_outputs and layer.node.op_type in ("Conv", "Gemm")
        if (fuses_bias or target.is_integer_only) and layer.bias_name and step is not None:
            scale = grid.scale.float().numpy().ravel() * np.float32(step)
            # The groups of a transposed convolution share their steps.
            scale = np.resize(scale, len(graph.constants[layer.bias_name]))
            _store_bias(layer, layer.bias_name, scale)
    if target.finish is not None:
        target.finish(graph)
    return graph
