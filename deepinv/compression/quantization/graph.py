"""An ONNX graph in a form that is cheap to copy, to edit and to run in parts."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from deepinv.models.onnx.runtime import Feed, true_inputs

Array = NDArray[Any]
Arrays = dict[str, Array]  # by the name of their tensor


def is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.float32


def names_of(tensors: Iterable[ir.Value | None]) -> list[str]:
    """The names of inputs or outputs, without the optional ones that a node leaves out."""
    return [tensor.name for tensor in tensors if tensor is not None and tensor.name]


def names_read_by(node: ir.Node) -> list[str]:
    """A node's inputs, and those of the nodes in its branches or its loop body."""
    names = names_of(node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph().all_nodes():
                names += names_of(inner.inputs)
    return names


def escapes(tensor: ir.Value) -> bool:
    """Whether the tensor leaves its graph: as an output, or into a branch or a loop body."""
    is_read_inside = any(node.graph is not tensor.graph for node in tensor.consumers())
    return tensor.is_graph_output() or is_read_inside


def sole_reader(tensor: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that reads the tensor, if nothing else needs it and it is one of ``op_types``."""
    readers = tensor.consumers()
    if len(readers) == 1 and readers[0].op_type in op_types and not escapes(tensor):
        return readers[0]
    return None


def has_other_readers(tensor: ir.Value) -> bool:
    """Whether more than one node reads the tensor, or it ``escapes``."""
    return len(tensor.consumers()) > 1 or escapes(tensor)


def is_needed(tensor: ir.Value) -> bool:
    return bool(tensor.uses()) or tensor.is_graph_output()


def is_unused(node: ir.Node) -> bool:
    return not any(map(is_needed, node.outputs))


def producer_of(tensor: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that writes the tensor, if it is one of ``op_types``."""
    node = None if tensor is None else tensor.producer()
    return node if node is not None and node.op_type in op_types else None


def new_node(
    op_type: str,
    inputs: Sequence[ir.Value],
    output: str,
    name: str | None = None,
    **attributes: Any,
) -> ir.Node:
    """A node with one output. By default it is named after that output and its type."""
    name = f"{output}/{op_type}" if name is None else name
    return ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=output)], name=name)


def rewire(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    """Let ``node`` read ``new`` wherever it reads ``old``."""
    for index, tensor in enumerate(node.inputs):
        if tensor is old:
            node.replace_input_with(index, new)


def _shell_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """``model`` without its nodes and constants."""
    graph = helper.make_graph(
        nodes=[],
        name=model.graph.name or "model",
        inputs=true_inputs(model.graph),
        outputs=model.graph.output,
        doc_string=model.graph.doc_string,
    )
    graph.metadata_props.extend(model.graph.metadata_props)
    shell = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
        producer_name="deepinv",
    )
    shell.metadata_props.extend(model.metadata_props)
    for field in ("doc_string", "domain", "model_version"):
        if model.HasField(field):
            setattr(shell, field, getattr(model, field))
    return shell


def _take_verbatim_fields(node: onnx.NodeProto) -> onnx.NodeProto:
    """A node with only those fields of ``node`` that onnx_ir would not write back unchanged.

    It would sort the metadata, and leave out an empty domain. ``node`` loses its metadata.
    """
    verbatim = onnx.NodeProto(
        domain=node.domain if node.HasField("domain") else None, metadata_props=node.metadata_props
    )
    node.ClearField("metadata_props")
    return verbatim


def _nodes_of(graph: onnx.GraphProto) -> ir.Graph:
    """The structure of ``graph``, with empty initializers, and a name of its own for each node."""
    structure = helper.make_graph(
        nodes=graph.node,
        name=graph.name,
        inputs=[onnx.ValueInfoProto(name=tensor.name) for tensor in true_inputs(graph)],
        outputs=[onnx.ValueInfoProto(name=tensor.name) for tensor in graph.output],
        initializer=[onnx.TensorProto(name=tensor.name) for tensor in graph.initializer],
    )
    taken = set()
    for index, node in enumerate(structure.node):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{index}"
        taken.add(node.name)
    verbatim = [_take_verbatim_fields(node) for node in structure.node]
    nodes = ir.from_proto(structure)
    for node, fields in zip(nodes, verbatim, strict=True):
        node.meta["verbatim"] = fields
    return nodes


@dataclass
class Graph:
    """The ``nodes`` of a model in the order of execution, and its ``constants``.

    onnx_ir's objects refer to one another, so only the garbage collector frees them. The arrays of
    the initializers are therefore kept apart, in ``constants``, where they are freed at once.
    Copies of a graph share these arrays, so a constant is replaced and never changed in place.
    """

    nodes: ir.Graph
    constants: Arrays
    shell: onnx.ModelProto  # the rest of the model: its inputs, outputs, opsets and metadata
    feed: Feed  # makes all of the graph's inputs from a batch of images
    excluded: frozenset[str] = frozenset()  # the nodes that must stay as they are, in float

    @classmethod
    def of(cls, model: onnx.ModelProto, feed: Feed | None = None) -> "Graph":
        constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        feed = feed or Feed.of(model.graph)
        return cls(_nodes_of(model.graph), constants, _shell_of(model), feed)

    def copy(self) -> "Graph":
        return replace(self, nodes=self.nodes.clone(), constants=dict(self.constants))

    @property
    def image_input(self) -> str:
        return self.feed.name

    @property
    def inputs(self) -> list[str]:
        return names_of(self.nodes.inputs)

    @property
    def outputs(self) -> list[str]:
        return names_of(self.nodes.outputs)

    def tensors(self) -> dict[str, ir.Value]:
        """The constants, the inputs, and then the nodes' outputs in their order, by name."""
        return ir.convenience.create_value_mapping(self.nodes, include_subgraphs=False)

    def position(self, node: ir.Node) -> int:
        return list(self.nodes).index(node)

    def constant(self, tensor: ir.Value | None) -> Array | None:
        """The tensor's array, if it is a constant."""
        return None if tensor is None else self.constants.get(tensor.name)

    def constant_inputs(self, node: ir.Node) -> list[Array]:
        return [self.constants[name] for name in names_of(node.inputs) if name in self.constants]

    def set_constant(self, name: str, array: Array) -> ir.Value:
        """Give the constant ``name`` this array. If the graph has none of that name, add it."""
        if name not in self.constants:
            self.nodes.initializers.add(ir.Value(name=name))
        self.constants[name] = array
        return self.nodes.initializers[name]

    def replace_constant_by(self, node: ir.Node) -> None:
        """Drop the constant that is named like ``node``'s output. Its readers get that output."""
        (output,) = node.outputs
        del self.constants[output.name]
        constant = self.nodes.initializers.pop(output.name)
        constant.replace_all_uses_with(output, replace_graph_outputs=True)

    def bypass(self, node: ir.Node, source: ir.Value) -> None:
        """Remove ``node``. Its input ``source`` takes the name and the readers of its output."""
        (output,) = node.outputs
        output.replace_all_uses_with(source, replace_graph_outputs=True)
        self.nodes.remove(node, safe=True)
        source.name = output.name

    def replace(self, old: ir.Node, new: Sequence[ir.Node]) -> None:
        """Put ``new`` nodes in the place of ``old``. The last of them writes its output."""
        ir.convenience.replace_nodes_and_values(
            self.nodes,
            insertion_point=old,
            old_nodes=[old],
            new_nodes=new,
            old_values=old.outputs,
            new_values=new[-1].outputs,
        )

    def _needed_nodes(self, inputs: list[str], outputs: list[str]) -> ir.Graph:
        """The nodes between these tensors. They are copied, unless they are the whole graph."""
        is_whole = set(inputs) == set(self.inputs) and outputs == self.outputs
        if is_whole and not any(map(is_unused, self.nodes)):
            return self.nodes
        return ir.convenience.extract(self.nodes, inputs, outputs)

    def model(self) -> onnx.ModelProto:
        """The whole model, without the nodes and constants that no output needs."""
        model, constants = self.part(self.shell.graph.input, self.shell.graph.output)
        for name, array in constants.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def part(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> tuple[onnx.ModelProto, Arrays]:
        """A model without initializers from ``inputs`` to ``outputs``, and its constants."""
        needed = self._needed_nodes(
            inputs=[tensor.name for tensor in inputs], outputs=[tensor.name for tensor in outputs]
        )
        model = copy.deepcopy(self.shell)
        graph = model.graph
        del graph.input[:]
        del graph.output[:]
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        for node in needed:
            written = graph.node.add()
            ir.serde.serialize_node_into(written, node)
            if "verbatim" in node.meta:
                written.MergeFrom(node.meta["verbatim"])
        names = {name for name, tensor in needed.initializers.items() if is_needed(tensor)}
        return model, {name: array for name, array in self.constants.items() if name in names}


def reduced_axes(reduction: ir.Node, graph: Graph) -> list[int]:
    """A reduction's axes, which are an attribute before opset 18, and an input from there on."""
    if len(reduction.inputs) == 1:
        return sorted(reduction.attributes.get_ints("axes", ()))
    axes = graph.constant(reduction.inputs[1])
    return [] if axes is None else sorted(axes.ravel().tolist())
