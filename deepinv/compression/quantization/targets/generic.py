"""Every layer in integers, with UINT8 activations, as NPUs and Arm processors want."""

import numpy as np
from onnx import NodeProto, helper

from deepinv.compression.quantization.graph import Graph, attributes
from deepinv.compression.quantization.targets.rules import Target


def _mean_over(axis: int, node: NodeProto, source: str, result: str, graph: Graph) -> NodeProto:
    if len(node.input) == 1:
        return helper.make_node(
            "ReduceMean", [source], [result], f"{node.name}/{axis}", axes=[axis]
        )
    graph.constants[f"axes/{axis}"] = np.array([axis], np.int64)
    return helper.make_node("ReduceMean", [source, f"axes/{axis}"], [result], f"{node.name}/{axis}")


def _split_means(graph: Graph) -> None:
    """Between integer kernels, ONNX Runtime takes a mean far faster one axis at a time."""
    nodes = []
    for node in graph.nodes:
        options = attributes(node) if node.op_type == "ReduceMean" else {"keepdims": 0}
        given = options.get("axes", graph.constants.get("".join(node.input[1:]), ()))
        axes = sorted(np.ravel(given).tolist())
        is_pool = options.get("keepdims", 1) and axes in ([2, 3], [-2, -1])
        if is_pool and node.name not in graph.excluded:
            rows, (first, last) = f"{node.output[0]}/rows", axes
            nodes.append(_mean_over(last, node, node.input[0], rows, graph))
            nodes.append(_mean_over(first, node, rows, node.output[0], graph))
        else:
            nodes.append(node)
    graph.nodes = nodes


# Without VNNI, x86 adds pairs of products in INT16, which holds 2 x 255 x 64 and no more.
RULES = Target(
    is_symmetric=False, fuses_outputs=True, dense_bits=7, weight_bits=(4, 8), finish=_split_means
)
