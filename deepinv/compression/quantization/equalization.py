"""Equalise the ranges of a tensor's channels, without changing the graph's function.

Each channel is divided by a factor where it is written, and multiplied by it where it is read
(Nagel et al. 2019; Xiao et al. 2023). Either folds into weights if it can, and is a Mul if not.

In a residual stream, tensors that are added to one another must share their factors. These fold
into all the convolutions that write the stream and all that read it, so it stays in integers.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from onnx import NodeProto, helper
from torch import Tensor

from deepinv.compression.quantization.graph import Array, Graph, attributes, rewire
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.ranges import SPREAD, Observed

_HOMOGENEOUS = {"Relu", "LeakyRelu", "PRelu", "MaxPool"}
_LINKS = {"Add", "Relu", "MaxPool", "AveragePool"}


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
    nodes = [one for name in graph.inputs for one in added.get(name, ())]
    for node, names in zip(graph.nodes, outputs, strict=True):
        nodes += [node, *(one for name in names for one in added.get(name, ()))]
    graph.nodes = nodes
    return graph


class Stream(NamedTuple):
    """Tensors joined by additions, which nothing but convolutions writes or reads."""

    tensors: set[str]
    writers: list[Layer]
    readers: list[Layer]


def find_streams(graph: Graph) -> Iterator[Stream]:
    regions: dict[str, set[str]] = {}
    links = [node for node in graph.nodes if node.op_type in _LINKS]
    for node in links:
        names = (*node.input, *node.output)
        joined = set(names).union(*(regions.get(name, ()) for name in names))
        regions |= dict.fromkeys(joined, joined)
    layers = [layer for layer in find_layers(graph) if layer.node.op_type == "Conv"]
    known = {node.name for node in links} | {layer.name for layer in layers}
    producers, users = graph.producers(), graph.readers()
    sums = (regions[node.output[0]] for node in links if node.op_type == "Add")
    for tensors in {min(region): region for region in sums}.values():
        if tensors <= producers.keys() and all(
            node.name in known for name in tensors for node in (producers[name], *users[name])
        ):
            writers = [layer for layer in layers if layer.output in tensors]
            readers = [layer for layer in layers if layer.node.input[0] in tensors]
            if len({(len(layer.weight), layer.weight.ndim) for layer in writers}) == 1:
                yield Stream(tensors, writers, readers)


def stream_factors(
    graph: Graph, observed: Mapping[str, Observed]
) -> tuple[dict[str, Tensor], dict[str, Observed]]:
    """The factors of each stream, by its first tensor, and ``observed`` once they are folded."""
    observed, chosen = dict(observed), {}
    for stream in find_streams(graph):
        seen = {name: observed[name] for name in sorted(stream.tensors & observed.keys())}
        if not seen:
            continue
        ranges = torch.stack([torch.maximum(-one.low, one.high).amax(0) for one in seen.values()])
        shares = (ranges / ranges.amax(1, keepdim=True).clamp(min=1e-30)).amax(0)
        chosen[min(stream.tensors)] = factors = shares.clamp(min=1 / SPREAD).sqrt().float()
        for name, one in seen.items():
            observed[name] = one._replace(
                low=one.low / factors, high=one.high / factors, variance=one.variance / factors**2
            )
    return chosen, observed


def equalize_streams(graph: Graph, factors: Mapping[str, Tensor]) -> Graph:
    """A copy of ``graph`` with the same function, whose streams are divided by ``factors``."""
    graph = graph.copy()
    for stream in list(find_streams(graph)):
        if (own := factors.get(min(stream.tensors))) is not None:
            for layer in stream.writers:
                layer.scale_outputs(1 / own.numpy())
            for layer in stream.readers:
                layer.scale_inputs(own.numpy())
    return graph
