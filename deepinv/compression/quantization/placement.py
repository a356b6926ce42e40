"""Which activations get a quantizer, and which nodes read its result.

The inputs of layers are quantized. An integer convolution of ONNX Runtime also needs a quantizer
on its output. Nothing else gets one, so masks, softmax, normalisation, a transformer's residual
stream and whatever follows the last layers, such as box arithmetic, stay in float.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from deepinv.compression.quantization.graph import (
    Graph,
    escapes,
    names_of,
    names_read_by,
    producer_of,
    sole_reader,
)
from deepinv.compression.quantization.layers import Layer, find_layers

Interval = tuple[float, float]

# These compute in integers if all their inputs are quantized.
INTEGER_OPERATORS = {"Add", "MaxPool", "AveragePool"}
# These only move, pick or interpolate values. In integers, their output is on their input's grid.
GRID_KEEPERS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherND", "GlobalMaxPool", "Identity"),
    *("MaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
)
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "Softmax"}
# A transformer's residual stream passes through these.
_STREAM_OPERATORS = {"Add", "Concat", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}
# ONNX Runtime moves quantizers through these, and then rounds a float layer's weights by itself.
_TRANSPARENT = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
# Beyond these inputs, an activation function is constant to well within one step.
_SATURATION = {"HardSwish": (-3, math.inf), "Gelu": (-4, math.inf), "Sigmoid": (-9, 9)}
_UNBOUNDED = (-math.inf, math.inf)


class Site(NamedTuple):
    """An activation that gets a quantizer."""

    label: str  # for the user, as in "input of conv1"
    axis: int  # of its channels
    is_shared: bool  # whether all nodes read the quantized tensor, or only the layers
    bounds: Interval  # the tensor may be clipped to these without changing any result
    fixed_range: Interval | None = None  # that of its grid, if its kernel leaves no choice
    is_gated: bool = False  # whether a gate in integers, or its product, reads or writes it


class Placement(NamedTuple):
    """The sites by tensor name, and the names of the layers that read one."""

    sites: dict[str, Site]
    layers: set[str]


def after_rectifier(tensor: ir.Value) -> ir.Value:
    """The result of a Relu or Clip that a kernel would fuse with the tensor, or else the tensor."""
    rectifier = sole_reader(tensor, "Relu", "Clip")
    return tensor if rectifier is None else rectifier.outputs[0]


def saturation(node: ir.Node) -> Interval:
    """The interval outside which ``node`` cannot tell values apart."""
    if node.op_type == "HardSigmoid":
        slope = node.attributes.get_float("alpha", 0.2)
        offset = node.attributes.get_float("beta", 0.5)
        if slope > 0:
            return -offset / slope, (1 - offset) / slope
    return _SATURATION.get(node.op_type, _UNBOUNDED)


def _interval_read(tensor: ir.Value) -> Interval:
    """The interval outside which no reader of the tensor can tell values apart."""
    if escapes(tensor):
        return _UNBOUNDED
    readers = tensor.consumers()
    if len(readers) == 1:
        return saturation(readers[0])
    products = [node for node in readers if node.op_type == "Mul"]
    gates = [node for node in readers if node.op_type in ("Sigmoid", "HardSigmoid")]
    if len(gates) == 1 and len(products) == len(readers) - 1:
        (gate,) = gates
        is_swish = all(gate.outputs[0] in product.inputs for product in products)
        if is_swish:  # x * gate(x) vanishes where the gate closes
            return saturation(gate)[0], math.inf
    return _UNBOUNDED


def clip_interval(graph: Graph, clip: ir.Node) -> Interval:
    """The bounds of a Clip, as far as they are constants."""
    floor = graph.constant(clip.inputs[1]) if len(clip.inputs) > 1 else None
    ceiling = graph.constant(clip.inputs[2]) if len(clip.inputs) > 2 else None
    low = -math.inf if floor is None else floor.item()
    high = math.inf if ceiling is None else ceiling.item()
    return low, high


def bounds_of(graph: Graph, tensor: ir.Value) -> Interval:
    """The interval that matters to the tensor's readers, within that of a Clip that writes it."""
    low, high = _interval_read(tensor)
    clip = producer_of(tensor, "Clip")
    floor, ceiling = _UNBOUNDED if clip is None else clip_interval(graph, clip)
    return max(low, floor), min(high, ceiling)


def _tensors_before_layers(graph: Graph) -> set[str]:
    """The tensors on whose values some layer depends."""
    tensors = {layer.input for layer in find_layers(graph, with_excluded=True)}
    for node in reversed(graph.nodes):
        if node.op_type != "Shape" and tensors.intersection(names_of(node.outputs)):
            tensors.update(names_read_by(node))
    return tensors


def _tensors_before_excluded(graph: Graph) -> set[str]:
    """The tensors that an excluded node reads, directly or through transparent nodes."""
    tensors: set[str] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op_type in _TRANSPARENT and node.outputs[0].name in tensors
        if passes_on or node.name in graph.excluded:
            tensors.update(names_read_by(node))
    return tensors


def _tensors_before_normalizations(graph: Graph) -> set[str]:
    """The tensors that are summed into a normalisation's input, as a transformer's stream is."""
    tensors: set[str] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op_type in _STREAM_OPERATORS and node.outputs[0].name in tensors
        if passes_on or node.op_type in _NORMALIZATIONS:
            tensors.update(names_of(node.inputs))
    return tensors


class Placer:
    """Places quantizers before ``layers``, and with ``fuses_outputs`` also after convolutions."""

    integer_operators = frozenset(INTEGER_OPERATORS)
    integer_gates: frozenset[str] = frozenset()  # the types of gate that it keeps in integers
    _layers_with_integer_outputs: tuple[str, ...] = ("Conv",)

    def __init__(
        self,
        graph: Graph,
        layers: list[Layer],
        *,
        fuses_outputs: bool,
        sizes: Mapping[str, float] | None = None,
    ) -> None:
        self.layers = layers
        self._sizes = sizes  # of each tensor, if they are known
        self._graph = graph
        self._fuses_outputs = fuses_outputs
        self._before_layers = _tensors_before_layers(graph)
        self._before_excluded = _tensors_before_excluded(graph)
        self._before_normalizations = _tensors_before_normalizations(graph)

    def _integer_output(self, layer: Layer) -> ir.Value | None:
        """The tensor that the layer's kernel writes, if it must write integers."""
        if not self._fuses_outputs or layer.node.op_type not in self._layers_with_integer_outputs:
            return None
        output = after_rectifier(layer.node.outputs[0])
        if layer.output in self._before_excluded or output.name in self._before_excluded:
            return None
        if output.name not in self._before_layers or output.name in self._before_normalizations:
            return None
        return output

    def _reads_shortcut(self, layer: Layer) -> bool:
        """Whether the layer is a convolution whose input is also a residual block's shortcut."""
        source = layer.node.inputs[0]
        is_added = any(node.op_type == "Add" for node in source.consumers())
        return is_added and layer.is_convolution and source.name not in self._before_normalizations

    def _add_integer_results(self, sites: dict[str, Site], in_float: Collection[str]) -> None:
        """Mark as shared each site that an addition or a pool computes from shared sites alone."""
        for node in self._graph.nodes:
            if node.op_type not in INTEGER_OPERATORS:
                continue
            output = after_rectifier(node.outputs[0]).name
            inputs = names_of(node.inputs)
            if output in sites and all(name in sites and sites[name].is_shared for name in inputs):
                sites[output] = sites[output]._replace(is_shared=True)

    def place(self, in_float: Collection[str] = ()) -> Placement:
        """The placement in which a layer runs in float if one of its tensors is ``in_float``."""
        sites: dict[str, Site] = {}
        quantized_layers = set()
        for layer in self.layers:
            source = layer.node.inputs[0]
            output = self._integer_output(layer)
            if any(name in in_float for name in names_of([source, output])):
                continue
            quantized_layers.add(layer.name)
            is_shared = source.name in sites and sites[source.name].is_shared
            if not self._fuses_outputs and self._reads_shortcut(layer):
                is_shared = True  # such a runtime needs the Add to read the quantized tensor too
            sites[source.name] = Site(
                label=f"input of {layer.name}",
                axis=layer.channel_axis,
                is_shared=is_shared,
                bounds=bounds_of(self._graph, source),
            )
            if output is not None:
                sites[output.name] = Site(
                    label=f"output of {layer.name}",
                    axis=layer.channel_axis,
                    is_shared=True,
                    bounds=bounds_of(self._graph, output),
                )
        self._add_integer_results(sites, in_float)
        for name in self._before_excluded.intersection(sites):
            sites[name] = sites[name]._replace(is_shared=False)
        return Placement(sites, quantized_layers)
