"""Equalise the residual streams of convolutional networks, at no cost in time.

Tensors that are added to one another must share their factors. These fold into all the
convolutions that write the stream and all that read it, so its additions stay in integers.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.ranges import SPREAD, Observed

_LINKS = {"Add", "Relu", "MaxPool", "AveragePool"}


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
