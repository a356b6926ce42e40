"""The nodes of a graph that multiply by constant weights, seen as matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from deepinv.compression.quantization.graph import Array, Graph, attributes, is_float, rewire
from deepinv.modules.conv_patches import ConvGeometry


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer. The bias of a MatMul is the constant of the Add after it."""

    graph: Graph
    node: NodeProto
    bias_node: NodeProto | None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def weight(self) -> Array:
        return self.graph.constants[self.node.input[1]]

    @property
    def bias_name(self) -> str | None:
        if self.bias_node is None:
            return next(iter(self.node.input[2:]), None) or None
        return next(name for name in self.bias_node.input if name in self.graph.constants)

    @property
    def output(self) -> str:
        return (self.bias_node or self.node).output[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def is_transposed(self) -> bool:
        return self.node.op_type == "ConvTranspose"

    @property
    def groups(self) -> int:
        return 1 if self.is_transposed else attributes(self.node).get("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def axis(self) -> int:
        """The weight's axis of output channels."""
        return 0 if self.node.op_type == "Conv" else 1 - attributes(self.node).get("transB", 0)

    @property
    def width(self) -> int:
        """The number of weights for each output channel."""
        return self.weight.size // self.weight.shape[self.axis]

    @property
    def channel_axis(self) -> int:
        """The axis of channels in the layer's input and output."""
        return 1 if self.is_convolution else -1

    def geometry(self, input_shape: Sequence[int]) -> ConvGeometry:
        if not self.is_convolution:
            return ConvGeometry()
        options, kernel = attributes(self.node), self.weight.shape[2:]
        stride, dilation = (options.get(key, [1] * len(kernel)) for key in ("strides", "dilations"))
        pads, mode = options.get("pads", [0] * 2 * len(kernel)), options.get("auto_pad", b"")
        pairs = list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True))
        if mode.startswith(b"SAME"):
            axes = zip(input_shape[2:], kernel, stride, dilation, strict=True)
            totals = [max((k - 1) * d - (size - 1) % s, 0) for size, k, s, d in axes]
            order = 1 if mode == b"SAME_UPPER" else -1
            pairs = [(total // 2, total - total // 2)[::order] for total in totals]
        padding = [side for pair in reversed(pairs) for side in pair]
        return ConvGeometry(kernel, stride, dilation, padding, self.groups)

    def matrix(self) -> Tensor:
        """(groups, outputs of a group, weights of an output), then a column for a fitted bias."""
        weight = torch.tensor(self.weight).movedim(self.axis, 0)
        name = None if self.is_transposed else self.bias_name
        bias = None if name is None else torch.tensor(self.graph.constants[name])
        return ConvGeometry(groups=self.groups).matrix(weight, bias)

    def store(self, matrix: Tensor) -> None:
        """The inverse of ``matrix``."""
        rows, old = matrix.flatten(0, 1).float().cpu().numpy(), self.weight.swapaxes(0, self.axis)
        weight = rows[:, : old[0].size].reshape(old.shape).swapaxes(0, self.axis)
        self.graph.constants[self.node.input[1]] = np.ascontiguousarray(weight)
        if self.bias_name and not self.is_transposed:
            self.graph.constants[self.bias_name] = rows[:, -1].copy()

    def scale_outputs(self, factors: Array) -> None:
        self.store(self.matrix() * torch.from_numpy(factors).view(self.groups, -1, 1))

    def scale_inputs(self, factors: Array) -> None:
        matrix, taps = self.matrix(), int(np.prod(self.weight.shape[2:]))
        columns = torch.from_numpy(factors).view(self.groups, 1, -1).repeat_interleave(taps, -1)
        matrix[..., : columns.shape[-1]] *= columns
        self.store(matrix)


def _is_layer(node: NodeProto, graph: Graph) -> bool:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.domain:
        return False
    x, weight, *bias = (graph.constants.get(name) for name in node.input if name)
    if x is not None or weight is None or not all(map(is_float, (weight, *bias))):
        return False
    if node.op_type.startswith("Conv"):
        return True
    has_plain_bias = all(one is None or one.ndim < 2 or len(one) == 1 for one in bias)
    return weight.ndim == 2 and has_plain_bias and not attributes(node).get("transA")


def find_layers(graph: Graph, *, with_excluded: bool = False) -> list[Layer]:
    """In the order of execution. An excluded one counts as an operator like any other."""
    readers, layers = graph.readers(), []
    for node in graph.nodes:
        if _is_layer(node, graph) and (with_excluded or node.name not in graph.excluded):
            after, bias_node = readers[node.output[0]], None
            if node.op_type == "MatMul" and [one.op_type for one in after] == ["Add"]:
                shapes = [graph.constants[k].shape for k in after[0].input if k in graph.constants]
                if shapes == [graph.constants[node.input[1]].shape[1:]]:
                    bias_node = after[0]
            layers.append(Layer(graph, node, bias_node))
    return layers


def normalize_layers(graph: Graph) -> None:
    """Give each layer constants of its own, and each Conv and Gemm a plain vector as its bias."""
    readers, constants = graph.readers(), graph.constants
    for layer in find_layers(graph):
        node, adder = layer.node, layer.bias_node or layer.node
        for owner, name in ((node, node.input[1]), (adder, layer.bias_name)):
            if name and len(readers[name]) > 1:
                constants[f"{name}@{layer.name}"] = constants[name]
                rewire(owner, name, f"{name}@{layer.name}")
        if node.op_type in ("Conv", "Gemm"):
            options, name = attributes(node), layer.bias_name or f"{layer.name}/bias"
            bias = np.zeros(layer.weight.shape[layer.axis], np.float32)
            constants[name] = bias + options.get("beta", 1) * constants.get(name, bias).ravel()
            if "alpha" in options:
                constants[node.input[1]] = options["alpha"] * layer.weight
            node.input[2:] = [name]
            for attribute in node.attribute:
                if attribute.name in ("alpha", "beta"):
                    attribute.f = 1
