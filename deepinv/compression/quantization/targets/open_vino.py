"""OpenVINO on a CPU.

Its convolutions take their activation function and the next quantizer into one kernel. A quantizer
between a convolution and that function would only stand in the way.
"""

import numpy as np
from onnx import helper

from deepinv.compression.quantization.graph import Graph, attributes
from deepinv.compression.quantization.targets import generic


def _spell_hard_swish(graph: Graph) -> None:
    """OpenVINO fuses ``x * clip(x + 3, 0, 6) / 6``, and not ``x * HardSigmoid(x)``."""
    producers, nodes = graph.producers(), []
    graph.constants |= {f"hard_swish/{k}": np.array(k, np.float32) for k in (0, 3, 6)}
    for node in graph.nodes:
        nodes.append(node)
        for x, name in (node.input, node.input[::-1]) if node.op_type == "Mul" else ():
            gate = producers.get(name, node)
            slope, offset = attributes(gate).get("alpha", 0), attributes(gate).get("beta", 0.5)
            if (gate.op_type, gate.input[0], round(6 * slope, 4), offset) == (
                "HardSigmoid",
                x,
                1,
                0.5,
            ):
                total, clipped, product = (f"{node.output[0]}/{k}" for k in ("Add", "Clip", "Mul"))
                nodes[-1:] = [
                    helper.make_node("Add", [x, "hard_swish/3"], [total], total),
                    helper.make_node(
                        "Clip", [total, "hard_swish/0", "hard_swish/6"], [clipped], clipped
                    ),
                    helper.make_node("Mul", [x, clipped], [product], product),
                    helper.make_node("Div", [product, "hard_swish/6"], node.output, node.name),
                ]
    graph.nodes = nodes


RULES = generic.RULES._replace(fuses_outputs=False, fuses_factors=True, finish=_spell_hard_swish)
