"""Equalise the channels of residual streams.

Tensors that are added to one another must share their factors. These fold into all the
convolutions that write the stream and all that read it, so it stays in integers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.components import components
from deepinv.compression.quantization.graph import Graph, escapes, names_of
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.ranges import MAX_SPREAD, Observed

# A factor on a channel of all their inputs is the same factor on that channel of their output.
_LINKS = {"Add", "Relu", "MaxPool", "AveragePool"}


class Stream(NamedTuple):
    """Tensors joined by additions, which nothing but convolutions writes or reads."""

    tensors: set[str]
    writers: list[Layer]
    readers: list[Layer]

    @property
    def name(self) -> str:
        return min(self.tensors)


def find_streams(graph: Graph) -> list[Stream]:
    """The residual streams whose channels can be scaled through the convolutions around them."""
    tensors = graph.tensors()
    links = [node for node in graph.nodes if node.op_type in _LINKS]
    convolutions = [layer for layer in find_layers(graph) if layer.node.op_type == "Conv"]
    scalable = {*links, *(layer.node for layer in convolutions)}

    def can_scale(name: str) -> bool:
        tensor = tensors[name]
        neighbours = [tensor.producer(), *tensor.consumers()]
        return scalable.issuperset(neighbours) and not escapes(tensor)

    component_of = components(names_of([*node.inputs, *node.outputs]) for node in links)
    additions = [node for node in links if node.op_type == "Add"]
    around_additions = [frozenset(component_of[node.outputs[0].name]) for node in additions]
    streams = []
    for names in dict.fromkeys(around_additions):  # each once, in the order of execution
        writers = [layer for layer in convolutions if layer.output in names]
        readers = [layer for layer in convolutions if layer.input in names]
        # If the writers differ, an addition broadcasts one tensor over the channels of another.
        are_alike = len({(layer.output_channels, layer.weight.ndim) for layer in writers}) == 1
        if are_alike and all(map(can_scale, names)):
            streams.append(Stream(set(names), writers, readers))
    return streams


def stream_factors(
    graph: Graph, observed: Mapping[str, Observed]
) -> tuple[dict[str, Tensor], dict[str, Observed]]:
    """The factors of each stream, by its name, and ``observed`` as it is once they are folded."""
    factors = {}
    folded = dict(observed)
    for stream in find_streams(graph):
        sites = sorted(stream.tensors.intersection(observed))
        if not sites:
            continue
        # As (sites, channels). Each channel takes its largest share of a site's largest magnitude.
        magnitudes = torch.stack([observed[name].max_magnitude() for name in sites])
        shares_by_site = magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)
        shares = shares_by_site.amax(0)
        # The root leaves half of the spread in the stream, and gives half to the readers' weights.
        factors[stream.name] = shares.clamp(min=1 / MAX_SPREAD).sqrt().float()
        for name in sites:
            folded[name] = observed[name].divided_by(factors[stream.name])
    return factors, folded


def equalize_streams(graph: Graph, factors: Mapping[str, Tensor]) -> Graph:
    """A copy of ``graph`` with the same function, whose streams are divided by ``factors``."""
    graph = graph.copy()
    for stream in find_streams(graph):
        if stream.name not in factors:
            continue
        by_channel = factors[stream.name].numpy()
        for layer in stream.writers:
            layer.scale_outputs(1 / by_channel)
        for layer in stream.readers:
            layer.scale_inputs(by_channel)
    return graph
