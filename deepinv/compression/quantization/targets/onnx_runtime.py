"""ONNX Runtime on an x86 processor: integers only where they beat float.

It has no integer kernel for hard-swish, SiLU or PReLU. Around each, it converts the tensor to
float and back and changes its layout, which costs more than a light convolution saves. Such layers
keep INT8 weights, and compute in float. The choice counts operations and times nothing, so that
every machine writes the same file.
"""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, helper

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.targets import generic

# The multiplications in integers that pay for one value that a layer writes, and for one that
# enters or leaves integers. A linear layer needs no change of layout.
_OUTPUT_COST, _BORDER_COST, _LINEAR_BORDER_COST = 48, 512, 96
_INTEGER = {"Add", "MaxPool", "AveragePool"}


def _faster_layers(graph: Graph, placer: Placer, sizes: Mapping[str, float]) -> list[Layer]:
    """The layers of each block of adjoining integer kernels that pays for its border."""
    placement, readers = placer.place(), graph.readers()
    shared = {name for name, site in placement.sites.items() if site.is_shared}
    layers = {one.name: one for one in placer.layers}
    blocks: dict[str, set[str]] = {}  # by node and by tensor, the names of all that adjoin it
    kernels, written = set(), set()
    for node in graph.nodes:
        output = placer.after_rectifier(node.output[0])
        is_fed = node.name in layers or (node.op_type in _INTEGER and shared >= set(node.input))
        if node.name in layers and not layers[node.name].is_convolution:
            names = [f"node {node.name}"]
        elif is_fed and output in shared:
            names = [f"node {node.name}", output, *placement.sites.keys() & node.input]
            written.add(output)
        else:
            continue
        kernels.add(node.name)
        joined = set(names).union(*(blocks.get(name, ()) for name in names))
        blocks |= dict.fromkeys(joined, joined)

    def is_faster(block: set[str]) -> bool:
        own = [layer for name, layer in layers.items() if f"node {name}" in block]
        if len(block) == 1:
            inner, outer = own[0].width, own[0].weight.size // own[0].width
            return inner * outer > _LINEAR_BORDER_COST * (inner + outer)
        gain = sum(sizes[layer.output] * (layer.width - _OUTPUT_COST) for layer in own)
        inside = {k for k in block & written if all(one.name in kernels for one in readers[k])}
        return gain > _BORDER_COST * sum(sizes[k] for k in block & placement.sites.keys() - inside)

    return [one for k, one in layers.items() if k in kernels and is_faster(blocks[f"node {k}"])]


def _narrow_indices(graph: Graph) -> None:
    """Tables of indices, as of an adaptive pool, can outweigh INT8 weights. A Cast folds too."""
    for name, value in list(graph.constants.items()):
        if value.dtype == np.int64 and value.size > 256 and np.abs(value).max() < 2**15:
            is_byte = value.min() >= 0 and value.max() < 256
            graph.constants[f"{name}/narrow"] = graph.constants.pop(name).astype(
                "u1" if is_byte else "i2"
            )
            graph.nodes.insert(
                0, helper.make_node("Cast", [f"{name}/narrow"], [name], to=TensorProto.INT64)
            )


RULES = generic.RULES._replace(
    integer_layers=_faster_layers, folds_float_layers=True, finish=_narrow_indices
)
