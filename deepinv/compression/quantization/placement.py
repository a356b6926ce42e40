"""Which activations get a quantizer, and which nodes read its result.

The inputs of layers are quantized. An integer convolution of ONNX Runtime also needs a quantizer
on its output. Nothing else gets one, so masks, softmax, normalisation, a transformer's residual
stream and whatever follows the last layers, such as box arithmetic, stay in float.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from onnx import NodeProto

from deepinv.compression.quantization.graph import Graph, attributes, reads
from deepinv.compression.quantization.layers import Layer, find_layers

_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "Softmax"}
_STREAM = {"Add", "Concat", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}
# ONNX Runtime moves quantizers through these, and then rounds a float layer's weights by itself.
_TRANSPARENT = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
# Beyond these inputs, an activation function is constant to well within one step.
_SATURATION = {"HardSwish": (-3, math.inf), "Gelu": (-4, math.inf), "Sigmoid": (-9, 9)}


class Site(NamedTuple):
    """A quantized activation, whose values matter only within ``bounds``.

    If it ``is_shared``, it is made in integers, and all nodes read that. Otherwise only layers do.
    """

    label: str
    axis: int
    is_shared: bool
    bounds: tuple[float, float]


class Placement(NamedTuple):
    """The sites by tensor name, and the names of the layers that read one."""

    sites: dict[str, Site]
    layers: set[str]


def _saturation(readers: list[NodeProto]) -> tuple[float, float]:
    """The interval outside which ``readers`` cannot tell values apart."""
    gate, *others = readers
    low, high = _SATURATION.get(gate.op_type, (-math.inf, math.inf))
    if gate.op_type == "HardSigmoid" and (alpha := attributes(gate).get("alpha", 0.2)) > 0:
        beta = attributes(gate).get("beta", 0.5)
        low, high = -beta / alpha, (1 - beta) / alpha
    if not others:
        return low, high
    is_swish = all(one.op_type == "Mul" and gate.output[0] in one.input for one in others)
    return low if is_swish and "Sigmoid" in gate.op_type else -math.inf, math.inf


class Placer:
    """Places the quantizers of one graph. With ``fused_outputs``, also after convolutions."""

    def __init__(self, graph: Graph, fused_outputs: bool) -> None:
        self._graph, self.layers = graph, find_layers(graph)
        self._readers, self._producers = graph.readers(), graph.producers()
        self._fused_outputs = fused_outputs
        self._before_layers = {one.node.input[0] for one in find_layers(graph, with_excluded=True)}
        self._exact: set[str] = set()  # what an excluded node reads
        self._streams: set[str] = set()
        for node in reversed(graph.nodes):
            is_passed_on = node.op_type in _TRANSPARENT and node.output[0] in self._exact
            if is_passed_on or node.name in graph.excluded:
                self._exact.update(reads(node))
            if node.op_type != "Shape" and self._before_layers.intersection(node.output):
                self._before_layers.update(reads(node))
            is_stream = node.op_type in _STREAM and node.output[0] in self._streams
            if is_stream or node.op_type in _NORMALIZATIONS:
                self._streams.update(node.input)

    def after_rectifier(self, name: str) -> str:
        """The tensor, or the result of a Relu or Clip that a kernel would fuse with it."""
        readers = self._readers[name]
        is_fused = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip")
        return readers[0].output[0] if is_fused else name

    def _output(self, layer: Layer) -> str | None:
        """The tensor that the layer's integer kernel writes, if it must write integers."""
        name = self.after_rectifier(layer.output)
        if self._exact & {name, layer.output}:
            return None
        is_feature = name in self._before_layers and name not in self._streams
        return name if self._fused_outputs and layer.node.op_type == "Conv" and is_feature else None

    def _bounds(self, name: str) -> tuple[float, float]:
        low, high = _saturation(self._readers[name])
        if (node := self._producers.get(name)) and node.op_type == "Clip":
            floor, ceiling, *_ = *map(self._graph.constants.get, node.input[1:]), None, None
            low = low if floor is None else max(low, floor.item())
            high = high if ceiling is None else min(high, ceiling.item())
        return low, high

    def place(self, in_float: Collection[str] = ()) -> Placement:
        """A layer runs in float if one of its tensors is ``in_float``."""
        sites, layers = dict[str, Site](), set()
        for layer in self.layers:
            source, output = layer.node.input[0], self._output(layer)
            if source in in_float or output in in_float:
                continue
            layers.add(layer.name)
            is_shared = source in sites and sites[source].is_shared
            # Without fused outputs, a residual Add still reads what its block's first layer does.
            is_shared |= not self._fused_outputs and self._is_residual(source, layer)
            label = f"input of {layer.name}"
            sites[source] = Site(label, layer.channel_axis, is_shared, self._bounds(source))
            if output is not None:
                sites[output] = Site(f"output of {layer.name}", 1, True, self._bounds(output))
        for node in self._graph.nodes:
            is_integer = all(name in sites and sites[name].is_shared for name in node.input)
            if is_integer and node.op_type in ("Add", "MaxPool", "AveragePool"):
                name = self.after_rectifier(node.output[0])
                if name in sites:
                    sites[name] = sites[name]._replace(is_shared=True)
        for name in self._exact & sites.keys():
            sites[name] = sites[name]._replace(is_shared=False)
        return Placement(sites, layers)

    def _is_residual(self, name: str, layer: Layer) -> bool:
        is_added = any(node.op_type == "Add" for node in self._readers[name])
        return is_added and layer.is_convolution and name not in self._streams
