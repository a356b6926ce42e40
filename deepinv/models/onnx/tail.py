"""Cut an ONNX graph into a body and a tail, and join them again.

The *tail* has the last nodes that select, sort or round, such as ArgMax and NonMaxSuppression, and
all that follows them. Its outputs jump at the smallest change, so no error can be measured on them.
A job therefore works on the *body*, which ends in the last float tensors before the tail.
"""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deepinv.models.onnx.opsets import opset_of, with_opset

_FILTERS = {"NonMaxSuppression", "NonZero", "Compress", "Unique"}  # their outputs' sizes vary
_SELECTORS = {"ArgMax", "ArgMin", "TopK", "Hardmax"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
_ROUNDINGS = {"Round", "Floor", "Ceil", "Sign"}
_LAYERS = {"Conv", "ConvTranspose", "DeformConv", "LSTM", "GRU", "RNN"}
_PRODUCTS = {"Gemm", "MatMul", "Einsum"}
_SHAPE_READERS = {"Shape", "Size"}
_BOX_MATRIX_SIZE = 16  # a product with a 4 by 4 matrix converts boxes, and is no layer


class Parts(NamedTuple):
    """A graph in two parts.

    The body's first outputs are the ``measured`` tensors. Any others are shapes that the tail
    needs. The tail's inputs have the names of the body's outputs and inputs.
    """

    body: onnx.ModelProto
    tail: onnx.ModelProto
    measured: list[str]


def _with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """``node``, and the nodes in its branches or its loop body."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def _reads(node: ir.Node) -> list[ir.Value]:
    """The values that ``node`` or its inner nodes take from the node's own graph."""
    values = (value for inner in _with_inner_nodes(node) for value in inner.inputs)
    return [value for value in values if value is not None and value.graph is node.graph]


def _reads_values_of(node: ir.Node, values: Collection[ir.Value]) -> bool:
    """Reading only a shape does not count."""
    return node.op_type not in _SHAPE_READERS and any(value in values for value in _reads(node))


def _downstream(graph: ir.Graph, starts: Iterable[ir.Value]) -> set[ir.Value]:
    """``starts``, and every value that is computed from their values."""
    reached = set(starts)
    for node in graph:
        if _reads_values_of(node, reached):
            reached.update(node.outputs)
    return reached


def _upstream(
    graph: ir.Graph, starts: Iterable[ir.Value], stops: Collection[ir.Value] = ()
) -> set[ir.Value]:
    """``starts``, and every value that they need, back to ``stops``."""
    reached = set(starts)
    for node in reversed(graph):
        if any(value in reached and value not in stops for value in node.outputs):
            reached.update(_reads(node))
    return reached


def _is_layer(node: ir.Node, from_inputs: Collection[ir.Value]) -> bool:
    """Whether ``node`` applies learned weights, or has an inner node that does."""
    for inner in _with_inner_nodes(node):
        if inner.op_type in _LAYERS:
            return True
        if inner.op_type not in _PRODUCTS:
            continue
        for value in inner.inputs[:2]:
            if value is not None and value not in from_inputs:
                weight = ir.convenience.get_const_tensor(value)
                if weight is None or weight.size > _BOX_MATRIX_SIZE:
                    return True
    return False


def learned_layers(graph: ir.Graph) -> list[ir.Node]:
    """The nodes of a sorted ``graph`` that apply learned weights to what comes from its inputs."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    from_inputs = _downstream(graph, inputs)
    return [n for n in graph if _reads_values_of(n, from_inputs) and _is_layer(n, from_inputs)]


def _is_filter(node: ir.Node) -> bool:
    return any(inner.op_type in _FILTERS for inner in _with_inner_nodes(node))


def _is_discrete(node: ir.Node) -> bool:
    """Whether ``node`` selects, sorts or rounds."""
    if node.op_type == "Cast":
        return not ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    operators = _SELECTORS | _COMPARISONS | _ROUNDINGS
    return any(inner.op_type in operators for inner in _with_inner_nodes(node))


def _returns_an_object(node: ir.Node) -> bool:
    """Whether it gives the graph an output of strings, or a list or dict."""
    return any(
        not isinstance(value.type, ir.TensorType | None) or value.dtype == ir.DataType.STRING
        for value in node.outputs
        if value.is_graph_output()
    )


def _sorts_the_outputs(node: ir.Node, graph: ir.Graph) -> bool:
    """Whether it is a TopK that picks as many rows as an output has, as RT-DETR's does."""
    if node.op_type != "TopK" or len(node.inputs) < 2 or node.inputs[1] is None:
        return False
    count = ir.convenience.get_const_tensor(node.inputs[1])
    row_counts = [size for output in graph.outputs for size in tuple(output.shape or ())[1:-1]]
    return count is not None and count.numpy().item() in row_counts


def _after(graph: ir.Graph, nodes: Collection[ir.Node]) -> set[ir.Value]:
    """The outputs of ``nodes``, and all that depend on them in any way."""
    reached: set[ir.Value] = set()
    for node in graph:
        if node in nodes or not reached.isdisjoint(_reads(node)):
            reached.update(node.outputs)
    return reached


def _tail_values(graph: ir.Graph, layers: list[ir.Node], learned: set[ir.Value]) -> set[ir.Value]:
    """What the tail computes.

    A comparison or a rounding between two layers is part of the network. Layers that follow a
    choice of rows, as in a two-stage detector, belong to the tail.
    """
    nodes = [node for node in graph if _reads_values_of(node, learned)]
    roots = {node for node in nodes if _is_filter(node) or _sorts_the_outputs(node, graph)}
    roots.update(node for node in nodes if _returns_an_object(node))
    after_rows = _after(graph, roots)
    body_layers = [layer for layer in layers if layer.outputs[0] not in after_rows]
    inside = _upstream(graph, [layer.outputs[0] for layer in body_layers])
    roots.update(node for node in nodes if _is_discrete(node) and inside.isdisjoint(node.outputs))
    return _after(graph, roots)


def _common_origins(
    graph: ir.Graph, tensors: set[ir.Value], layers: list[ir.Node], learned: set[ir.Value]
) -> list[ir.Value]:
    """``tensors`` in the graph's order. Those that are decoded from one tensor give way to it.

    So boxes and scores give way to the head's output, which a file without a tail would return.
    """
    origins: dict[ir.Value, set[ir.Value]] = {}  # the tensors that all paths to each go through
    layer_set = set(layers)
    for node in graph:
        sources = [origins[value] for value in _reads(node) if value in origins]
        shared = set.intersection(*sources) if sources and node not in layer_set else set()
        for output in learned.intersection(node.outputs):
            origins[output] = shared | {output}
    ordered = [value for node in graph for value in node.outputs if value in origins]
    for origin in reversed(ordered):
        decoded = {tensor for tensor in tensors if origin in origins[tensor]}
        if len(decoded) > 1:
            tensors = (tensors - decoded) | {origin}
    return [value for value in ordered if value in tensors]


def _position_among_outputs(value: ir.Value, graph: ir.Graph) -> int:
    """That of the first output which comes from ``value``. The first is the main one."""
    reached = _downstream(graph, [value])
    positions = [index for index, output in enumerate(graph.outputs) if output in reached]
    return min(positions, default=len(graph.outputs))


def _inner_shapes(
    graph: ir.Graph, measured: list[ir.Value], learned: set[ir.Value], in_tail: set[ir.Value]
) -> list[ir.Value]:
    """The shapes that the tail needs of tensors which only the body computes."""
    readers = [node for node in graph if node.op_type in _SHAPE_READERS]
    all_shapes = [node.outputs[0] for node in readers]
    computed = _upstream(graph, graph.outputs, {*measured, *all_shapes})
    only_in_body = learned - computed - in_tail
    inner = [node.outputs[0] for node in readers if node.inputs[0] in only_in_body]
    needed = _upstream(graph, graph.outputs, {*measured, *inner})
    return [shape for shape in inner if shape in needed]


def _unflattened(value: ir.Value) -> ir.Value:
    """``value``, or the tensor of which it is a flat copy, since that still has its channels."""
    node = value.producer()
    if node is None or node.op_type not in ("Reshape", "Flatten") or value.is_graph_output():
        return value
    source = node.inputs[0]
    assert source is not None
    is_flat = value.shape is None or len(value.shape) <= 2
    was_flat = source.shape is not None and len(source.shape) <= 2
    return source if is_flat and not was_flat else value


def _infer_inner_shapes(model: ir.Model) -> None:
    """The inputs and outputs stay as the user declared them."""
    as_declared = {value: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    passes.ShapeInferencePass(strict_mode=False)(model)
    for value, shape in as_declared.items():
        value.shape = shape


def _declare(values: list[ir.Value], usual_type: ir.DataType) -> None:
    """Give a type and a rank to tensors at the cut. Their sizes may depend on the images'."""
    for value in values:
        if not value.is_graph_output():
            value.type = value.type or ir.TensorType(usual_type)
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))


def part(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> onnx.ModelProto:
    """The nodes of ``model`` that compute ``outputs`` from ``inputs``."""
    extract = copy.copy(model)
    extract.graph = ir.convenience.extract(model.graph, inputs, outputs)
    return ir.to_proto(extract)


def cut(model: onnx.ModelProto) -> Parts | None:
    """The parts of ``model``, or ``None`` if it has no tail."""
    whole = ir.from_proto(model)
    passes.InlinePass()(whole)
    graph = whole.graph
    graph.sort()
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    layers = learned_layers(graph)
    learned = _downstream(graph, [value for layer in layers for value in layer.outputs])
    in_tail = _tail_values(graph, layers, learned)
    if in_tail.isdisjoint(graph.outputs):
        return None

    tail_nodes = [node for node in graph if not in_tail.isdisjoint(node.outputs)]
    read_by_tail = [value for node in tail_nodes for value in _reads(node)]
    last_floats = learned.intersection([*graph.outputs, *read_by_tail]) - in_tail
    _infer_inner_shapes(whole)
    measured = _common_origins(graph, set(map(_unflattened, last_floats)), layers, learned)
    measured.sort(key=lambda value: _position_among_outputs(value, graph))

    shapes = _inner_shapes(graph, measured, learned, in_tail)
    _declare(measured, ir.DataType.FLOAT)
    _declare(shapes, ir.DataType.INT64)
    return Parts(
        body=part(whole, list(graph.inputs), [*measured, *shapes]),
        tail=part(whole, [*measured, *shapes, *inputs], list(graph.outputs)),
        measured=[str(value.name) for value in measured],
    )


def with_outputs(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """The part of ``model`` that computes the tensors of those ``names``."""
    whole = ir.from_proto(model)
    values = ir.convenience.create_value_mapping(whole.graph, include_subgraphs=False)
    return part(whole, list(whole.graph.inputs), [values[name] for name in names])


def without_constant_shapes(parts: Parts) -> Parts:
    """``parts`` after the body was folded. Shapes that are constants now move to the tail."""
    body, tail = ir.from_proto(parts.body).graph, ir.from_proto(parts.tail)
    constants = {value.name: value for value in body.outputs if value.is_initializer()}
    if not constants:
        return parts
    for value in [value for value in tail.graph.inputs if value.name in constants]:
        tail.graph.inputs.remove(value)
        value.const_value = constants[value.name].const_value
        tail.graph.register_initializer(value)
    names = [str(value.name) for value in body.outputs if value.name not in constants]
    return Parts(with_outputs(parts.body, names), ir.to_proto(tail), parts.measured)


def has_varying_sizes(tail: onnx.ModelProto) -> bool:
    """Whether its outputs are objects, or have sizes that depend on what the image shows."""
    graph = ir.from_proto(tail).graph
    if any(map(_returns_an_object, graph)):
        return True
    filtered = _after(graph, {node for node in graph if _is_filter(node)})
    outputs = [output for output in graph.outputs if output in filtered]
    return any(output.shape is None or not output.shape.is_static() for output in outputs)


def likely_kind(parts: Parts) -> str:
    """The kind of the body's output as far as the tail shows it, or else ``auto``."""
    if has_varying_sizes(parts.tail):  # none of a detector's several tensors is the main one
        return "raw" if len(parts.measured) > 1 else "auto"
    scores = ir.from_proto(parts.tail).graph.inputs[0]
    if not any(node.op_type == "ArgMax" for node in scores.consumers()):
        return "auto"
    return {2: "classification", 4: "segmentation"}.get(len(scores.shape or ()), "auto")


def join(body: onnx.ModelProto, tail: onnx.ModelProto) -> onnx.ModelProto:
    """One graph with the body's inputs, opset and metadata, and the tail's outputs."""
    model = ir.from_proto(body)
    graph, ending = model.graph, ir.from_proto(with_opset(tail, opset_of(body))).graph
    sources = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    outputs = list(ending.outputs)
    ending.outputs.clear()
    for value in ending.inputs:
        value.replace_all_uses_with(sources[value.name])
        outputs = [sources[value.name] if output is value else output for output in outputs]
    for constant in list(ending.initializers.values()):
        del ending.initializers[str(constant.name)]
        constant.name = f"tail/{constant.name}"
        graph.register_initializer(constant)
    nodes = list(ending)
    ending.remove(nodes)
    graph.extend(nodes)
    graph.outputs[:] = outputs
    for domain, version in ending.opset_imports.items():
        graph.opset_imports.setdefault(domain, version)
    passes.NameFixPass()(model)  # nodes that both parts need have the same names in both
    return ir.to_proto(model)
