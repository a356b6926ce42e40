"""ONNX Runtime on an x86 processor: integers only where they beat float.

It has no integer kernel for hard-swish, SiLU or PReLU. Around each, it converts the tensor to
float and back and changes its layout, which costs more than a light convolution saves. Such layers
keep INT8 weights, and compute in float. The choice counts operations and times nothing, so that
every machine writes the same file.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from deepinv.compression.quantization.components import components
from deepinv.compression.quantization.graph import Graph, escapes, names_of, new_node
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import INTEGER_OPERATORS, Placer, after_rectifier
from deepinv.compression.quantization.targets import generic

# Each cost is for one value: so many multiplications must move to integers to make up for it.
_OUTPUT_COST = 48  # for a value that a convolution writes
_BORDER_COST = 512  # for a value that is converted from float to integers, or back
_LINEAR_BORDER_COST = 96  # the same at a linear layer, which needs no change of layout
_SMALL_TABLE = 256  # with no more indices than this, a narrower type saves less than its Cast takes


def _linear_layer_pays(layer: Layer) -> bool:
    """Whether its multiplications make up for converting its inputs and outputs."""
    return layer.weight.size > _LINEAR_BORDER_COST * (layer.width + layer.output_channels)


def _integer_kernels(graph: Graph, placer: Placer) -> dict[ir.Node, ir.Value]:
    """The nodes that would both read and write integers, each with the tensor that it writes."""
    shared = {name for name, site in placer.place().sites.items() if site.is_shared}
    convolutions = {layer.node for layer in placer.layers if layer.is_convolution}
    kernels = {}
    for node in graph.nodes:
        reads_integers = shared.issuperset(names_of(node.inputs))
        is_integer_operator = node.op_type in INTEGER_OPERATORS and reads_integers
        output = after_rectifier(node.outputs[0])
        if (node in convolutions or is_integer_operator) and output.name in shared:
            kernels[node] = output
    return kernels


def _faster_layers(graph: Graph, placer: Placer, sizes: Mapping[str, float]) -> list[Layer]:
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

    def block_pays(block: set[ir.Node | str]) -> bool:
        layers = [layer for layer in placer.layers if layer.node in block]
        gain = sum(sizes[layer.output] * (layer.width - _OUTPUT_COST) for layer in layers)
        border = [name for name in sites if name in block and name not in never_converted]
        return gain > _BORDER_COST * sum(sizes[name] for name in border)

    def pays(layer: Layer) -> bool:
        if not layer.is_convolution:
            return _linear_layer_pays(layer)
        return layer.node in kernels and block_pays(block_of[layer.node])

    return [layer for layer in placer.layers if pays(layer)]


def _narrow_indices(graph: Graph) -> None:
    """Store large INT64 constants in 8 or 16 bits, with a Cast that the runtime folds as it loads.

    Tables of indices, such as an adaptive pool's, can take more space than the INT8 weights.
    """
    for name, table in list(graph.constants.items()):
        if table.dtype != np.int64 or table.size <= _SMALL_TABLE:
            continue
        if np.abs(table).max() > np.iinfo(np.int16).max:
            continue
        fits_byte = table.min() >= 0 and table.max() <= np.iinfo(np.uint8).max
        narrow = table.astype(np.uint8 if fits_byte else np.int16)
        constant = graph.set_constant(f"{name}/narrow", narrow)
        cast = new_node("Cast", [constant], name, name="", to=TensorProto.INT64)
        graph.nodes.insert_before(graph.nodes[0], cast)
        graph.replace_constant_by(cast)


RULES = generic.RULES._replace(
    integer_layers=_faster_layers, folds_float_layers=True, finish=_narrow_indices
)
