"""Convolutions and linear layers in integers, with UINT8 activations, for any runtime of ONNX.

Activation functions other than rectifiers stay in float between them, unless the job asks for
integers only, as many NPUs do.
"""

import numpy as np
import onnx_ir as ir

from deepinv.compression.quantization.graph import Graph, new_node, reduced_axes
from deepinv.compression.quantization.targets.rules import Target


def _mean_over(axis: int, source: ir.Value, output: str, like: ir.Node, graph: Graph) -> ir.Node:
    """A ReduceMean over one axis, which takes its axes in the same form as the node ``like``."""
    name = f"{like.name}/{axis}"
    if len(like.inputs) == 1:
        return new_node("ReduceMean", [source], output, name, axes=[axis])
    axes = graph.set_constant(f"axes/{axis}", np.array([axis], np.int64))
    return new_node("ReduceMean", [source, axes], output, name)


def _split_means(graph: Graph) -> None:
    """Split each mean over height and width into two.

    Between integer kernels, ONNX Runtime takes a mean far faster one axis at a time.
    """
    for node in list(graph.nodes):
        if node.op_type != "ReduceMean" or node.name in graph.excluded:
            continue
        axes = reduced_axes(node, graph)
        if axes not in ([2, 3], [-2, -1]) or not node.attributes.get_int("keepdims", 1):
            continue
        height_axis, width_axis = axes
        output = node.outputs[0].name
        rows = _mean_over(width_axis, node.inputs[0], f"{output}/rows", like=node, graph=graph)
        whole = _mean_over(height_axis, rows.outputs[0], output, like=node, graph=graph)
        graph.replace(node, [rows, whole])


RULES = Target(
    is_symmetric=False,
    fuses_outputs=True,
    # Without VNNI, x86 adds pairs of products in INT16, which holds 2 x 255 x 64 and no more.
    dense_bits=7,
    weight_bits=(4, 8),
    offers_integer_only=True,
    finish=_split_means,
)
