"""Shorten what exporters spell out, so that quantizers are placed around whole operations."""

import numpy as np
import torch
from onnx import NodeProto, helper

from deepinv.compression.quantization.graph import Array, Graph
from deepinv.compression.quantization.layers import find_layers


class _Chains:
    """Follows a tensor through nodes that are its only readers."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers = graph, graph.readers()

    def after(self, name: str, *kinds: str) -> tuple[NodeProto, list[Array]] | None:
        """The one reader of a tensor, if it is of one of these ``kinds``, and its constants."""
        node, *others = self._readers[name] or [NodeProto()]
        if others or node.op_type not in kinds or node.name in self._graph.excluded:
            return None
        return node, [self._graph.constants[k] for k in node.input if k in self._graph.constants]


def _fold_scales(graph: Graph) -> set[str]:
    """Take a product or sum with a constant for each channel into the convolution before it."""
    chains, gone = _Chains(graph), set()
    for layer in (one for one in find_layers(graph) if one.node.op_type == "Conv"):
        per_channel = (1, len(layer.weight), *[1] * (layer.weight.ndim - 2))
        while (found := chains.after(layer.output, "Mul", "Add")) and len(found[1]) == 1:
            (node, (value,)), matrix = found, layer.matrix()
            if layer.bias_name not in graph.constants or value.ndim > len(per_channel):
                break
            if (
                value.size > 1
                and (1,) * (len(per_channel) - value.ndim) + value.shape != per_channel
            ):
                break
            rows = torch.tensor(value).flatten().expand(per_channel[1]).reshape(layer.groups, -1, 1)
            if node.op_type == "Mul":
                matrix *= rows
            else:
                matrix[..., -1:] += rows
            layer.store(matrix)
            layer.node.output[0] = node.output[0]
            gone.add(node.name)
    return gone


def _are(values: list[Array], *numbers: float) -> bool:
    return [one.ravel().tolist() for one in values] == [[number] for number in numbers]


def _fuse_hard_swish(graph: Graph) -> set[str]:
    """``x * clip(x + 3, 0, 6) / 6`` becomes ``x * HardSigmoid(x)``."""
    chains, gone = _Chains(graph), set()
    for add in graph.nodes:
        x = add.input[0] if add.op_type == "Add" and add.name not in graph.excluded else ""
        if not (x and _are([graph.constants.get(add.input[1], np.zeros(0))], 3)):
            continue
        clip = chains.after(add.output[0], "Clip")
        product = clip and _are(clip[1], 0, 6) and chains.after(clip[0].output[0], "Mul")
        quotient = product and x in product[0].input and chains.after(product[0].output[0], "Div")
        if (
            clip
            and product
            and quotient
            and _are([graph.constants.get(quotient[0].input[1], np.zeros(0))], 6)
        ):
            gate = helper.make_node("HardSigmoid", [x], clip[0].output, clip[0].name, alpha=1 / 6)
            clip[0].CopyFrom(gate)
            product[0].output[0] = quotient[0].output[0]
            gone |= {add.name, quotient[0].name}
    return gone


def tidy(graph: Graph) -> None:
    """In place, and with the same function. The excluded nodes stay as they are."""
    for rewrite in (_fuse_hard_swish, _fold_scales):
        gone = rewrite(graph)
        graph.nodes = [node for node in graph.nodes if node.name not in gone]
