"""Which operators compute in integers, and the edits for a file that has no others."""

from collections import defaultdict

import numpy as np
import onnx
import onnx_ir as ir

from deepinv.compression.quantization.graph import (
    Graph,
    is_float,
    names_of,
    names_read_by,
    new_node,
    producer_of,
    rewire,
    sole_reader,
)
from deepinv.compression.quantization.layers import LAYER_TYPES, find_layers
from deepinv.compression.quantization.placement import GRID_KEEPERS, clip_interval
from deepinv.compression.quantization.ranges import TOP_CODE
from deepinv.errors import UserError, setting

# All inputs of these are operands. Of other operators only the first is, and the rest are settings.
_COMBINING = {"Add", "Concat", "Max", "Min", "Mul", "PRelu", "Sub"}
_REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}
_RESHAPING = {"Flatten", "Gather", "GatherND", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# Those that LiteRT has 8-bit kernels for. NPUs mostly follow its list.
INTEGER_FORMS = frozenset(
    {
        *LAYER_TYPES,
        *GRID_KEEPERS,
        *_COMBINING,
        *_REDUCTIONS,
        *("Abs", "Clip", "Elu", "Exp", "Gelu", "HardSigmoid", "LeakyRelu", "Neg", "Relu"),
        *("AveragePool", "GlobalAveragePool", "Sigmoid", "Softmax", "Tanh"),
    }
)
_SIXTH = float(np.float32(1 / 6))  # hard-swish's slope, rounded as a file stores it


def keeps_axes(node: ir.Node) -> bool:
    """Whether the node's output has the axes of its input, if not their sizes."""
    if node.op_type in _REDUCTIONS:
        return bool(node.attributes.get_int("keepdims", 1))
    return node.op_type not in _RESHAPING


def activations(graph: Graph) -> set[str]:
    """The float tensors that depend on the images' values. Bytes count from their Cast on."""
    in_bytes: set[str] = set()
    in_float: set[str] = set()
    (in_float if graph.feed.dtype.kind == "f" else in_bytes).add(graph.image_input)
    for node in graph.nodes:
        if node.op_type in ("Shape", "Size"):
            continue
        reads_bytes = not in_bytes.isdisjoint(names_read_by(node))
        if in_float.intersection(names_read_by(node)) or (reads_bytes and node.op_type == "Cast"):
            in_float.update(names_of(node.outputs))
        elif reads_bytes:
            in_bytes.update(names_of(node.outputs))
    return in_float


def _ranks(graph: Graph) -> dict[str, int]:
    """Each tensor's number of axes, which is 0 or missing where it cannot be inferred."""
    inferred = onnx.shape_inference.infer_shapes(graph.model(), data_prop=True).graph
    declared = (*inferred.input, *inferred.value_info, *inferred.output)
    return {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in declared}


def _spell_batch_norm(graph: Graph, norm: ir.Node, rank: int) -> None:
    """On a map it becomes a depthwise convolution, whose weights have a step for each channel."""
    weight, bias, mean, variance = graph.constant_inputs(norm)
    gain = weight / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    x, output = norm.inputs[0], norm.outputs[0].name
    shift = graph.set_constant(f"{norm.name}/bias", bias - mean * gain)
    if rank > 2:
        filters = graph.set_constant(f"{norm.name}/weight", gain.reshape(-1, *[1] * (rank - 1)))
        nodes = [new_node("Conv", [x, filters, shift], output, norm.name, group=len(gain))]
    else:
        factors = graph.set_constant(f"{norm.name}/weight", gain)
        product = new_node("Mul", [x, factors], f"{output}/scaled")
        nodes = [product, new_node("Add", [product.outputs[0], shift], output, norm.name)]
    graph.replace(norm, nodes)


def _rewrite(graph: Graph, node: ir.Node, ranks: dict[str, int]) -> None:
    """Write the node in operators that have an integer form, if it has none but they do."""
    x, output = node.inputs[0], node.outputs[0].name
    if node.op_type == "HardSwish":
        gate = new_node("HardSigmoid", [x], f"{output}/gate", alpha=_SIXTH)
        graph.replace(node, [gate, new_node("Mul", [x, gate.outputs[0]], output, node.name)])
    elif node.op_type == "Div" and is_float(graph.constant(node.inputs[1])):
        factor = np.asarray(1 / graph.constants[node.inputs[1].name])
        inputs = [x, graph.set_constant(f"{output}/factor", factor)]
        graph.replace(node, [new_node("Mul", inputs, output, node.name)])
    elif node.op_type == "BatchNormalization":
        has_constants = len(graph.constant_inputs(node)) == len(node.inputs) - 1
        if has_constants and ranks.get(x.name):
            _spell_batch_norm(graph, node, ranks[x.name])


def _has_integer_form(node: ir.Node, graph: Graph, quantized: set[str]) -> bool:
    """For a node that is not a layer."""
    if node.op_type == "Cast":  # of images in bytes
        is_to_float = node.attributes.get_int("to") == onnx.TensorProto.FLOAT
        return is_to_float and node.inputs[0].name not in quantized
    if node.domain or node.op_type not in INTEGER_FORMS:
        return False
    if node.op_type in LAYER_TYPES:
        return node.op_type == "MatMul" and quantized.issuperset(names_of(node.inputs))
    if node.op_type in _COMBINING:
        constants = [graph.constants.get(x) for x in names_of(node.inputs) if x not in quantized]
        return all(array is not None and np.isfinite(array).all() for array in constants)
    if node.op_type == "Pad" and len(node.inputs) > 2:
        return not np.any(graph.constant(node.inputs[2]))
    if node.op_type == "Elu":
        return node.attributes.get_float("alpha", 1.0) == 1
    return True


def _check_integer_forms(graph: Graph) -> None:
    quantized, layers = activations(graph), {layer.node for layer in find_layers(graph)}
    refused = defaultdict(list)
    for node in graph.nodes:
        is_exempt = node in layers or node.outputs[0].name not in quantized
        if not is_exempt and not _has_integer_form(node, graph, quantized):
            refused[node.op_type].append(node.name)
    if refused:
        texts = [f"{op_type} (as in {names[0]})" for op_type, names in refused.items()]
        raise UserError(
            f"{setting('integer_only')} is set, but there is no integer form of "
            f"{', '.join(texts)}. Without that setting, such nodes compute in float"
        )


def prepare(graph: Graph) -> None:
    """Rewrite ``graph`` to the same function in integer forms, or name the nodes that have none.

    Each output gets an Identity, before which its quantizer can stand.
    """
    ranks, quantized = _ranks(graph), activations(graph)
    for node in list(graph.nodes):
        if node.outputs[0].name in quantized:
            _rewrite(graph, node, ranks)
    _check_integer_forms(graph)
    for index, output in enumerate(list(graph.nodes.outputs)):
        if output.name in quantized:
            name, output.name = output.name, f"{output.name}/unrounded"
            identity = new_node("Identity", [output], name)
            graph.nodes.append(identity)
            graph.nodes.outputs[index] = identity.outputs[0]


def quantize_operands(graph: Graph) -> None:
    """Store in 8 bits each constant that a node combines with a quantized tensor."""
    for node in list(graph.nodes):
        is_quantized = any(producer_of(x, "DequantizeLinear") for x in node.inputs)
        if node.op_type not in _COMBINING or not is_quantized:
            continue
        for operand in dict.fromkeys(node.inputs):
            array = graph.constant(operand)
            if array is None:
                continue
            low, high = array.min(initial=0), array.max(initial=0)
            scale = np.float32((high - low) / TOP_CODE or 1)
            zero = np.rint(-low / scale)
            codes = (np.rint(array / scale) + zero).clip(0, TOP_CODE)
            name = f"{operand.name}@{node.name}"
            inputs = [
                graph.set_constant(f"{name}/codes", np.asarray(codes, np.uint8)),
                graph.set_constant(f"{name}/scale", np.asarray(scale)),
                graph.set_constant(f"{name}/zero_point", np.asarray(zero, np.uint8)),
            ]
            dequantizer = new_node("DequantizeLinear", inputs, name)
            graph.nodes.insert_before(node, dequantizer)
            rewire(node, operand, dequantizer.outputs[0])


def _is_clipped_by_quantizer(rectifier: ir.Node, graph: Graph) -> bool:
    """Whether the grid of the quantizer after it lies within its bounds, to half a step."""
    quantizer = sole_reader(rectifier.outputs[0], "QuantizeLinear")
    if quantizer is None:
        return False
    scale, zero = (constant.item() for constant in graph.constant_inputs(quantizer))
    low, high = (0, np.inf) if rectifier.op_type == "Relu" else clip_interval(graph, rectifier)
    return low / scale + zero < 0.5 and high / scale + zero > TOP_CODE - 0.5


def drop_idle_nodes(graph: Graph) -> None:
    """Remove the outputs' Identity nodes, and rectifiers whose work a quantizer does."""
    for node in list(graph.nodes):
        source = node.inputs[0] if node.inputs else None
        if node.op_type == "Identity" and producer_of(source, "DequantizeLinear"):
            graph.bypass(node, source)
        elif node.op_type in ("Relu", "Clip") and _is_clipped_by_quantizer(node, graph):
            node.outputs[0].replace_all_uses_with(source)
            graph.nodes.remove(node, safe=True)
