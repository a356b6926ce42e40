"""Equalise the ranges of a tensor's channels, without changing the graph's function.

Each channel is divided by a factor where it is written, and multiplied by it where it is read
(Nagel et al. 2019; Xiao et al. 2023). Either folds into weights if it can, and is a Mul if not.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from deepinv.compression.quantization.graph import (
    Array,
    Graph,
    escapes,
    has_other_readers,
    new_node,
    producer_of,
    rewire,
)
from deepinv.compression.quantization.layers import Layer, find_layers

# For these, f(a * x) = a * f(x) if a is positive.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool")


def equalized_name(name: str) -> str:
    return f"{name}/equalized"


class Equalizer:
    """Finds the weights into which a tensor's factors can fold, and folds them in place.

    ``sites`` names the tensors that get quantizers. Factors never fold through another of them.
    The methods take the name of a tensor, and the ``axis`` of that tensor's channels.
    """

    def __init__(self, graph: Graph, sites: Collection[str]) -> None:
        self._graph = graph
        self._tensors = graph.tensors()
        self._sites = {self._tensors[name] for name in sites if name in self._tensors}
        layers = [layer for layer in find_layers(graph) if not layer.is_transposed]
        self._layer_of = {layer.node: layer for layer in layers}
        self._layer_writing = {layer.last_node.outputs[0]: layer for layer in layers}

    def _is_plain_layer_norm(self, node: ir.Node) -> bool:
        """Whether it normalises the last axis, and has constants as its gain and shift."""
        has_constants = all(self._graph.constant(tensor) is not None for tensor in node.inputs[1:])
        return has_constants and node.attributes.get_int("axis", -1) == -1

    def _scalable_writer(self, name: str, axis: int) -> Layer | ir.Node | None:
        """The layer or LayerNorm whose weights can scale this tensor, and no other."""
        tensor = self._tensors[name]
        while node := producer_of(tensor, *_HOMOGENEOUS):
            if node.op_type == "MaxPool" and axis != 1:  # it would pool over the channels
                return None
            tensor = node.inputs[0]
            if has_other_readers(tensor) or tensor in self._sites:
                return None
        layer = self._layer_writing.get(tensor)
        if layer is not None and layer.channel_axis == axis:
            return layer
        norm = producer_of(tensor, "LayerNormalization")
        if norm is None or norm.name in self._graph.excluded:
            return None
        return norm if axis == -1 and self._is_plain_layer_norm(norm) else None

    def _reading_layers(self, name: str) -> list[Layer]:
        readers = self._tensors[name].consumers()
        return [self._layer_of[node] for node in readers if node in self._layer_of]

    def _has_only_layers_as_readers(self, name: str) -> bool:
        tensor = self._tensors[name]
        return not escapes(tensor) and all(node in self._layer_of for node in tensor.consumers())

    def can_equalize(self, name: str, axis: int) -> bool:
        """Whether the tensor can get factors, with no Mul between a layer and its quantizer."""
        tensor = self._tensors[name]
        clip = producer_of(tensor, "Clip")
        if clip is not None and clip.inputs[0] in self._layer_writing:
            return False
        if any(node.op_type == "ConvTranspose" for node in tensor.consumers()):
            return False
        return all(layer.channel_axis == axis for layer in self._reading_layers(name))

    def needs_no_mul(self, name: str, axis: int) -> bool:
        """Whether the factors fold into both the writer and the readers, given ``can_equalize``."""
        return (
            self._has_only_layers_as_readers(name) and self._scalable_writer(name, axis) is not None
        )

    def has_dense_reader(self, name: str) -> bool:
        """Whether a reader mixes channels, so that different factors share a weight grid."""
        return any(not layer.is_depthwise for layer in self._reading_layers(name))

    def _mul_node(self, source: ir.Value, factors: Array, output: str) -> ir.Node:
        constant = self._graph.set_constant(f"{output}/factors", factors)
        return new_node("Mul", [source, constant], output)

    def _divide_layer_norm(self, norm: ir.Node, factors: Array, name: str) -> None:
        """Divide its gain and shift by ``factors``, in copies, since other nodes may share them."""
        for index, parameter in enumerate(norm.inputs[1:], start=1):
            divided = self._graph.constants[parameter.name] / factors
            constant = self._graph.set_constant(f"{parameter.name}@{name}", divided)
            norm.replace_input_with(index, constant)

    def apply(self, name: str, factors: Array) -> ir.Node | None:
        """Let the tensor's reading layers get it divided by ``factors``, which broadcast to it.

        Returns the Mul that must follow the tensor's producer, if one is needed.
        """
        tensor = self._tensors[name]
        writer = self._scalable_writer(name, axis=1 if factors.ndim > 1 else -1)
        layers = self._reading_layers(name)
        for layer in layers:
            layer.scale_inputs(factors.ravel())

        if writer is None:
            division = self._mul_node(tensor, 1 / factors, equalized_name(name))
            for layer in layers:
                rewire(layer.node, tensor, division.outputs[0])
            return division

        if isinstance(writer, Layer):
            writer.scale_outputs(1 / factors.ravel())
        else:
            self._divide_layer_norm(writer, factors, name)
        tensor.name = equalized_name(name)
        if self._has_only_layers_as_readers(name):
            return None
        # The other readers get the tensor as it was, under its old name.
        restoration = self._mul_node(tensor, factors, name)
        (restored,) = restoration.outputs
        tensor.replace_all_uses_with(restored, replace_graph_outputs=True)
        for node in (restoration, *(layer.node for layer in layers)):
            rewire(node, restored, tensor)
        self._sites.add(restored)
        return restoration


def equalize(graph: Graph, factors: Mapping[str, Array], sites: Collection[str] = ()) -> Graph:
    """A copy of ``graph`` in which ``equalized_name(name)`` is that tensor divided by its factors.

    Factors are shaped (channels,) for the last axis, and (channels, 1, ...) for the second.
    """
    graph = graph.copy()
    tensors = graph.tensors()
    equalizer = Equalizer(graph, {*sites, *factors})
    mul_nodes = {name: equalizer.apply(name, factors[name]) for name in factors}
    for name, tensor in reversed(tensors.items()):  # so that the nodes stand in the tensors' order
        mul = mul_nodes.get(name)
        if mul is None:
            continue
        if tensor.is_graph_input():
            graph.nodes.insert_before(graph.nodes[0], mul)
        else:
            graph.nodes.insert_after(tensor.producer(), mul)
    return graph
