"""Choose the layers whose integer kernels make up for the conversions around them.

The choice counts operations and times nothing, so that every machine writes the same file.
"""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from deepinv.compression.quantization.components import components
from deepinv.compression.quantization.graph import Graph, escapes, names_of
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import Placer, after_rectifier


class Costs(NamedTuple):
    """Each is for one value: so many multiplications must move to integers to make up for it."""

    output: float  # for a value that a convolution writes
    border: float  # for a value that is converted from float to integers, or back
    linear_border: float  # the same at a linear layer, which needs no change of layout
    has_hybrid_convolutions: bool  # whether a dense one can read integers and write float


def _integer_kernels(graph: Graph, placer: Placer) -> dict[ir.Node, ir.Value]:
    """The nodes that would both read and write integers, each with the tensor that it writes."""
    shared = {name for name, site in placer.place().sites.items() if site.is_shared}
    convolutions = {layer.node for layer in placer.layers if layer.is_convolution}
    kernels = {}
    for node in graph.nodes:
        reads_integers = shared.issuperset(set(names_of(node.inputs)) - graph.constants.keys())
        is_integer_operator = node.op_type in placer.integer_operators and reads_integers
        output = after_rectifier(node.outputs[0])
        if (node in convolutions or is_integer_operator) and output.name in shared:
            kernels[node] = output
    return kernels


def faster_layers(
    costs: Costs, graph: Graph, placer: Placer, sizes: Mapping[str, float]
) -> list[Layer]:
    """The layers that pay for the conversions around them.

    A linear layer stands alone. Convolutions form blocks with the integer kernels that they adjoin.
    """
    kernels = _integer_kernels(graph, placer)
    linear = {layer.node for layer in placer.layers if not layer.is_convolution}
    sites = placer.place().sites
    # A block is a set of kernels, and of the quantized tensors that they read and write.
    links: list[list[ir.Node | str]] = []
    never_converted = set()  # the tensors that stay in integers from their writer to all readers
    for node, output in kernels.items():
        quantized_inputs = [name for name in names_of(node.inputs) if name in sites]
        links.append([node, output.name, *quantized_inputs])
        readers = output.consumers()
        has_integer_readers = all(reader in kernels or reader in linear for reader in readers)
        if has_integer_readers and not escapes(output):
            never_converted.add(output.name)
    block_of = components(links)

    def gain(layer: Layer) -> float:
        return sizes[layer.output] * (layer.width - costs.output)

    def block_pays(block: set[ir.Node | str]) -> bool:
        layers = [layer for layer in placer.layers if layer.node in block]
        border = [name for name in sites if name in block and name not in never_converted]
        border_size = sum(sizes.get(name, 0) for name in border)
        return sum(map(gain, layers)) > costs.border * border_size

    def pays(layer: Layer) -> bool:
        if not layer.is_convolution:
            return layer.weight.size > costs.linear_border * (layer.width + layer.output_channels)
        if layer.node in kernels:
            return block_pays(block_of[layer.node])
        is_hybrid = costs.has_hybrid_convolutions and layer.groups == 1 and not layer.is_transposed
        return is_hybrid and gain(layer) > costs.border * sizes[layer.input]

    return [layer for layer in placer.layers if pays(layer)]
