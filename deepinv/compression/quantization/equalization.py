"""Equalise the ranges of a tensor's channels, without changing the graph's function.

Each channel is divided by a factor where it is written, and multiplied by it where it is read
(Nagel et al. 2019; Xiao et al. 2023). Either folds into weights if it can, and is a Mul if not.
"""

from collections.abc import Collection, Mapping

from onnx import NodeProto, helper

from deepinv.compression.quantization.graph import Array, Graph, attributes, rewire
from deepinv.compression.quantization.layers import Layer, find_layers

_HOMOGENEOUS = {"Relu", "LeakyRelu", "PRelu", "MaxPool"}


def equalized_name(name: str) -> str:
    return f"{name}/equalized"


class Equalizer:
    """Knows where the factors of a graph's tensors can fold: never through another of ``sites``."""

    def __init__(self, graph: Graph, sites: Collection[str]) -> None:
        self._sites = sites
        self._graph, self._readers, self._producers = graph, graph.readers(), graph.producers()
        layers = [layer for layer in find_layers(graph) if not layer.is_transposed]
        self._writers = {layer.output: layer for layer in layers}
        self._layers = {layer.name: layer for layer in layers}

    def _source(self, name: str, axis: int) -> Layer | NodeProto | None:
        """The layer or LayerNorm whose weights can scale this tensor, and no other."""
        while name not in self._writers:
            node = self._producers.get(name)
            if node is not None and self._is_own_layer_norm(node):
                return node if axis == -1 else None
            if node is None or node.op_type not in _HOMOGENEOUS:
                return None
            if len(self._readers[name := node.input[0]]) > 1 or name in self._sites:
                return None
        return self._writers[name] if self._writers[name].channel_axis == axis else None

    def _is_own_layer_norm(self, node: NodeProto) -> bool:
        return (
            node.op_type == "LayerNormalization"
            and attributes(node).get("axis", -1) == -1
            and all(name in self._graph.constants for name in node.input[1:])
        )

    def _reading_layers(self, name: str, axis: int) -> list[Layer]:
        layers = (self._layers.get(node.name) for node in self._readers[name])
        return [one for one in layers if one is not None and one.channel_axis == axis]

    def is_possible(self, name: str, axis: int) -> bool:
        """False if a Mul would part a layer from its quantizer."""
        node = self._producers.get(name)
        if node is not None and node.op_type == "Clip" and node.input[0] in self._writers:
            return False
        layers = [one for one in self._readers[name] if one.name in self._layers]
        is_transposed = any(one.op_type == "ConvTranspose" for one in self._readers[name])
        return not is_transposed and len(layers) == len(self._reading_layers(name, axis))

    def is_free(self, name: str, axis: int) -> bool:
        """Whether the factors fold at both ends."""
        folds = len(self._reading_layers(name, axis)) == len(self._readers[name])
        return folds and self._source(name, axis) is not None

    def has_dense_reader(self, name: str, axis: int) -> bool:
        """Whether channels with different factors would share a weight's grid."""
        return any(not layer.is_depthwise for layer in self._reading_layers(name, axis))

    def _multiply(self, source: str, factors: Array, target: str) -> NodeProto:
        self._graph.constants[f"{target}/factors"] = factors
        return helper.make_node("Mul", [source, f"{target}/factors"], [target], f"{target}/Mul")

    def apply(self, name: str, factors: Array) -> list[NodeProto]:
        """Fold ``factors``, shaped to broadcast. Returns the nodes that must follow the tensor."""
        axis, new = (1 if factors.ndim > 1 else -1), equalized_name(name)
        source, layers = self._source(name, axis), self._reading_layers(name, axis)
        for layer in layers:
            layer.scale_inputs(factors.ravel())
            rewire(layer.node, name, new)
        if source is None:
            return [self._multiply(name, 1 / factors, new)]
        if isinstance(source, Layer):
            source.scale_outputs(1 / factors.ravel())
        else:
            for index, old in enumerate(source.input[1:], start=1):
                source.input[index] = f"{old}@{name}"
                self._graph.constants[source.input[index]] = self._graph.constants[old] / factors
        self._producers[name].output[0] = new
        return [self._multiply(new, factors, name)] * (len(layers) < len(self._readers[name]))


def equalize(graph: Graph, factors: Mapping[str, Array], sites: Collection[str] = ()) -> Graph:
    """A copy of ``graph`` in which ``equalized_name(name)`` is that tensor over its factors.

    Factors are shaped (channels,) for the last axis, and (channels, 1, ...) for the second.
    """
    graph = graph.copy()
    outputs, equalizer = (
        [list(node.output) for node in graph.nodes],
        Equalizer(graph, {*sites, *factors}),
    )
    added = {name: equalizer.apply(name, one) for name, one in factors.items()}
    nodes = added.get(graph.input, [])
    for node, names in zip(graph.nodes, outputs, strict=True):
        nodes += [node, *(one for name in names for one in added.get(name, ()))]
    graph.nodes = nodes
    return graph
