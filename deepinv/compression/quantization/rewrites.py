"""Fuse what exporters write as several nodes, so that quantizers go around whole operations."""

import numpy as np
import onnx_ir as ir
import torch

from deepinv.compression.quantization.graph import Array, Graph, new_node, sole_reader
from deepinv.compression.quantization.layers import Layer, find_layers

_SIXTH = float(np.float32(1 / 6))  # hard-swish's slope, rounded as a file stores it


def _follower(graph: Graph, node: ir.Node, *op_types: str) -> ir.Node | None:
    """The only node that reads ``node``'s output, if it is one of ``op_types`` and may change."""
    reader = sole_reader(node.outputs[0], *op_types)
    return None if reader is None or reader.name in graph.excluded else reader


def _is_per_channel(constant: Array, layer: Layer) -> bool:
    """Whether ``constant`` broadcasts to the layer's output as one number for each channel."""
    rank = layer.weight.ndim
    if constant.ndim > rank:
        return False
    shape = (1,) * (rank - constant.ndim) + constant.shape
    return constant.size == 1 or shape[1] == constant.size == layer.output_channels


def _fold_follower(layer: Layer) -> bool:
    """Fold a following Mul or Add of a constant into the layer. Returns whether there was one."""
    graph = layer.graph
    node = _follower(graph, layer.node, "Mul", "Add")
    if node is None:
        return False
    constants = graph.constant_inputs(node)
    if len(constants) != 1 or not _is_per_channel(constants[0], layer):
        return False
    by_channel = torch.tensor(constants[0]).flatten().expand(layer.output_channels)
    by_row = by_channel.reshape(layer.groups, -1, 1)
    matrix = layer.matrix()
    if node.op_type == "Mul":
        matrix *= by_row
    else:
        matrix[..., -1:] += by_row
    layer.store(matrix)
    graph.bypass(node, layer.node.outputs[0])
    return True


def _has_constants(graph: Graph, inputs: tuple[ir.Value, ...], *numbers: float) -> bool:
    """Whether ``inputs`` are constants that each hold one of these ``numbers``, in order."""
    constants = [graph.constant(tensor) for tensor in inputs]
    found = [
        constant.item() for constant in constants if constant is not None and constant.size == 1
    ]
    return found == list(numbers)


def _fuse_hard_swish(graph: Graph, addition: ir.Node) -> None:
    """If ``addition`` begins ``x * clip(x + 3, 0, 6) / 6``, write ``x * HardSigmoid(x)``."""
    x = addition.inputs[0]
    if not _has_constants(graph, addition.inputs[1:], 3):
        return
    clip = _follower(graph, addition, "Clip")
    if clip is None or not _has_constants(graph, clip.inputs[1:], 0, 6):
        return
    product = _follower(graph, clip, "Mul")
    if product is None or x not in product.inputs:
        return
    division = _follower(graph, product, "Div")
    if division is None or not _has_constants(graph, division.inputs[1:], 6):
        return
    gate = new_node("HardSigmoid", [x], clip.outputs[0].name, name=clip.name, alpha=_SIXTH)
    graph.replace(clip, [gate])
    graph.nodes.remove(addition, safe=True)
    graph.bypass(division, product.outputs[0])


def fuse_operators(graph: Graph) -> None:
    """Rewrite ``graph`` in place, to the same function. The excluded nodes stay as they are.

    Its layers must be normalised, so that each convolution has a bias of its own.
    """
    for node in list(graph.nodes):
        if node.op_type == "Add" and node.name not in graph.excluded:
            _fuse_hard_swish(graph, node)
    for layer in find_layers(graph):
        if layer.node.op_type == "Conv":
            while _fold_follower(layer):
                pass
