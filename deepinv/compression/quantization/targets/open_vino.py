"""OpenVINO on a CPU.

Its convolutions take their activation function and the next quantizer into one kernel. A quantizer
between a convolution and that function would only stand in the way.
"""

import numpy as np
import onnx_ir as ir

from deepinv.compression.quantization.graph import Graph, is_unused, new_node, producer_of
from deepinv.compression.quantization.targets import generic


def _hard_swish_gate(product: ir.Node) -> ir.Node | None:
    """The HardSigmoid, if the Mul ``product`` is ``x * HardSigmoid(x)`` as in a hard-swish."""
    left, right = product.inputs
    for x, other in ((left, right), (right, left)):
        gate = producer_of(other, "HardSigmoid")
        if gate is None or gate.inputs[0] is not x:
            continue
        slope = gate.attributes.get_float("alpha", 0.2)
        offset = gate.attributes.get_float("beta", 0.5)
        if round(6 * slope, 4) == 1 and offset == 0.5:
            return gate
    return None


def _spell_hard_swish(graph: Graph) -> None:
    """Write each ``x * HardSigmoid(x)`` as ``x * clip(x + 3, 0, 6) / 6``, which OpenVINO fuses."""
    zero = graph.set_constant("hard_swish/0", np.array(0, np.float32))
    three = graph.set_constant("hard_swish/3", np.array(3, np.float32))
    six = graph.set_constant("hard_swish/6", np.array(6, np.float32))
    for node in list(graph.nodes):
        gate = _hard_swish_gate(node) if node.op_type == "Mul" else None
        if gate is None:
            continue
        x = gate.inputs[0]
        output = node.outputs[0].name
        add_name, clip_name, mul_name = f"{output}/Add", f"{output}/Clip", f"{output}/Mul"
        addition = new_node("Add", [x, three], add_name, name=add_name)
        clip = new_node("Clip", [addition.outputs[0], zero, six], clip_name, name=clip_name)
        product = new_node("Mul", [x, clip.outputs[0]], mul_name, name=mul_name)
        division = new_node("Div", [product.outputs[0], six], output, name=node.name)
        graph.replace(node, [addition, clip, product, division])
        if is_unused(gate):
            graph.nodes.remove(gate, safe=True)


RULES = generic.RULES._replace(
    fuses_outputs=False, fuses_factors=True, offers_integer_only=False, finish=_spell_hard_swish
)
