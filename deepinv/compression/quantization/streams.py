"""Equalise the channels of residual streams.

Tensors that are added to one another must share their factors. These fold into all the
convolutions that write the stream and all that read it, so it stays in integers.

Where gates compute in integers, as the sigmoid in ``x * sigmoid(x)`` may, a stream also goes
through their products. A gate that reads the stream then needs a Mul that restores its input.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from deepinv.compression.quantization.components import components
from deepinv.compression.quantization.graph import (
    Graph,
    escapes,
    names_of,
    new_node,
    producer_of,
    reduced_axes,
)
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.placement import Site
from deepinv.compression.quantization.ranges import (
    MAX_SPREAD,
    TOP_CODE,
    Observed,
    noise_share,
    plain_grid,
)

# A factor on a channel of all their inputs is the same factor on that channel of their output.
_LINKS = {"Add", "Relu", "MaxPool", "AveragePool"}
_LEAKY = {"LeakyRelu", "PRelu"}  # the same for their first input
# How far the factors of a gated stream follow its channels' ranges. Measured on EfficientNet-B0.
_DEPTHWISE_STRENGTH = 0.75
_DENSE_STRENGTH = 0.5  # a reader that mixes channels takes the rest into its weights
# Over the root of a map's positions, this is the share by which a photograph may pass the range of
# a channel there. Late in EfficientNet-B0, less clips some images badly.
_HEADROOM = 4
_MIN_GAIN = 0.001  # a smaller share of noise is not worth a Mul


class Stream(NamedTuple):
    """Tensors joined by additions, which nothing but convolutions and ``gates`` writes or reads."""

    tensors: set[str]
    writers: list[Layer]
    readers: list[Layer]
    gates: list[ir.Node]

    @property
    def name(self) -> str:
        return min(self.tensors)

    @property
    def has_dense_reader(self) -> bool:
        return any(not layer.is_depthwise for layer in self.readers)


def restored_name(gate: ir.Node) -> str:
    return f"{gate.name}/restored"


def _linked_inputs(node: ir.Node, graph: Graph, gates: Collection[str]) -> list[str]:
    """The inputs whose factors are also those of the node's output."""
    if node.op_type in _LINKS:
        return names_of(node.inputs)
    if not gates:
        return []
    if node.op_type == "Mul":
        gated = [x for x in node.inputs if producer_of(x, *gates) is None]
        return names_of(gated) if len(gated) == 1 else []
    is_over_map = node.op_type == "ReduceMean" and reduced_axes(node, graph) in ([2, 3], [-2, -1])
    if is_over_map or node.op_type in ("GlobalAveragePool", *_LEAKY):
        return names_of(node.inputs[:1])
    return []


def find_streams(graph: Graph, gates: Collection[str] = ()) -> list[Stream]:
    """The streams whose channels can be scaled through the convolutions around them.

    ``gates`` has the types of the gates that compute in integers.
    """
    tensors = graph.tensors()
    links = {}  # for each node, the tensors that it joins
    for node in graph.nodes:
        if inputs := _linked_inputs(node, graph, gates):
            links[node] = [*inputs, *names_of(node.outputs)]
    convolutions = [layer for layer in find_layers(graph) if layer.node.op_type == "Conv"]
    gate_nodes = [node for node in graph.nodes if node.op_type in gates]
    writers_of_streams = {*links, *(layer.node for layer in convolutions)}
    readers_of_streams = {*writers_of_streams, *gate_nodes}

    def can_scale(name: str) -> bool:
        tensor = tensors[name]
        is_read_well = readers_of_streams.issuperset(tensor.consumers()) and not escapes(tensor)
        return is_read_well and tensor.producer() in writers_of_streams

    component_of = components(links.values())
    # Without one of these, the factors of a single site fold as well.
    joints = [node for node in links if node.op_type in ("Add", "Mul", *_LEAKY)]
    around_joints = [frozenset(component_of[node.outputs[0].name]) for node in joints]
    streams = []
    for names in dict.fromkeys(around_joints):  # each once, in the order of execution
        writers = [layer for layer in convolutions if layer.output in names]
        readers = [layer for layer in convolutions if layer.input in names]
        # If these differ, a node broadcasts one tensor over the channels of another.
        forms = {(layer.output_channels, layer.weight.ndim) for layer in writers}
        forms |= {(layer.weight.shape[1] * layer.groups, layer.weight.ndim) for layer in readers}
        if len(forms) == 1 and all(map(can_scale, names)):
            reading_gates = [node for node in gate_nodes if node.inputs[0].name in names]
            streams.append(Stream(set(names), writers, readers, reading_gates))
    return streams


def _residual_factors(observed: Sequence[Observed]) -> Tensor:
    """Each channel takes its largest share of a site's largest magnitude."""
    magnitudes = torch.stack([site.max_magnitude() for site in observed])  # (sites, channels)
    shares_by_site = magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)
    # The root leaves half of the spread in the stream, and gives half to the readers' weights.
    return shares_by_site.amax(0).clamp(min=1 / MAX_SPREAD).sqrt().float()


def _gated_factors(stream: Stream, observed: Sequence[Observed], sites: Sequence[Site]) -> Tensor:
    """Each channel takes the geometric mean of its shares, since a gate's product has others."""
    pairs = zip(observed, sites, strict=True)
    magnitudes = torch.stack([values.max_magnitude(site.bounds) for values, site in pairs])
    shares_by_site = magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)
    shares = shares_by_site.clamp(min=1 / MAX_SPREAD).log().mean(0).exp()
    strength = _DENSE_STRENGTH if stream.has_dense_reader else _DEPTHWISE_STRENGTH
    factors = (shares / shares.max()) ** strength
    return ((factors * TOP_CODE).ceil() / TOP_CODE).float()  # the Mul holds them in 8 bits


def _noise(observed: Sequence[Observed], sites: Sequence[Site]) -> float:
    """The sum of the shares of noise that plain grids add to these sites."""
    pairs = zip(observed, sites, strict=True)
    return sum(
        noise_share(values, plain_grid(values, site, is_symmetric=False)) for values, site in pairs
    )


class _Offer(NamedTuple):
    """What the factors of a stream with gates would gain, and the values that it must restore."""

    name: str
    gain: float
    cost: int
    positions: int

    @property
    def worth(self) -> float:
        """Large maps come early, and all later layers inherit their noise."""
        return self.gain * self.positions**0.5 / self.cost


def _unaffordable(offers: Sequence[_Offer], restored_share: float) -> list[str]:
    """The streams that are left once those with the most gain for their cost have that share."""
    budget = restored_share * sum(offer.cost for offer in offers)
    names = []
    for offer in sorted(offers, key=lambda offer: -offer.worth):
        if offer.gain > _MIN_GAIN and offer.cost <= budget:
            budget -= offer.cost
        else:
            names.append(offer.name)
    return names


def _folded(
    stream: Stream, observed: Mapping[str, Observed], factors: Tensor
) -> dict[str, Observed]:
    """What is ``observed`` of the stream once it is divided by ``factors``.

    Before a dense layer, the inputs and products of gates also get headroom. Not so that layer's
    own map, whose rounding costs as much as its clipping.
    """
    names = stream.tensors.intersection(observed)
    folded = {name: observed[name].divided_by(factors) for name in names}
    if not (stream.gates and stream.has_dense_reader):
        return folded
    headroom = 1 + _HEADROOM / max(values.positions for values in folded.values()) ** 0.5
    read = {layer.input for layer in stream.readers}
    for name, values in folded.items():
        if name not in read or values.positions == 1:
            folded[name] = values._replace(low=values.low * headroom, high=values.high * headroom)
    return folded


def stream_factors(
    graph: Graph,
    observed: Mapping[str, Observed],
    sites: Mapping[str, Site],
    gates: Collection[str] = (),
    restored_share: float = 1.0,
) -> tuple[dict[str, Tensor], dict[str, Observed]]:
    """The factors of each stream, by its name, and ``observed`` as it is once they are folded.

    Restoring a gate's input takes time, so at most ``restored_share`` of their values need it.
    """
    streams = find_streams(graph, gates)
    factors, offers = {}, []
    for stream in streams:
        names = sorted(stream.tensors.intersection(observed))
        if not names:
            continue
        before, stream_sites = [observed[name] for name in names], [sites[name] for name in names]
        if not stream.gates:
            factors[stream.name] = _residual_factors(before)
            continue
        positions = max(values.positions for values in before)
        if positions == 1:  # so few values say too little about each channel's range
            continue
        factors[stream.name] = by_channel = _gated_factors(stream, before, stream_sites)
        after = [values.divided_by(by_channel) for values in before]
        gain = _noise(before, stream_sites) - _noise(after, stream_sites)
        cost = len(stream.gates) * len(by_channel) * positions
        offers.append(_Offer(stream.name, gain, cost, positions))
    for name in _unaffordable(offers, restored_share):
        del factors[name]
    folded = dict(observed)
    for stream in streams:
        if stream.name in factors:
            folded.update(_folded(stream, observed, factors[stream.name]))
    return factors, folded


def equalize_streams(
    graph: Graph, factors: Mapping[str, Tensor], gates: Collection[str] = ()
) -> Graph:
    """A copy of ``graph`` with the same function, whose streams are divided by ``factors``."""
    graph = graph.copy()
    for stream in find_streams(graph, gates):
        if stream.name not in factors:
            continue
        by_channel = factors[stream.name].numpy()
        for layer in stream.writers:
            layer.scale_outputs(1 / by_channel)
        for layer in stream.readers:
            layer.scale_inputs(by_channel)
        map_axes = [1] * (stream.writers[0].weight.ndim - 2)
        for gate in stream.gates:
            name = restored_name(gate)
            constant = graph.set_constant(f"{name}/factors", by_channel.reshape(-1, *map_axes))
            restoration = new_node("Mul", [gate.inputs[0], constant], name)
            graph.nodes.insert_before(gate, restoration)
            gate.replace_input_with(0, restoration.outputs[0])
    return graph
