"""The nodes of a graph that multiply by constant weights, seen as matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deepinv.compression.quantization.graph import (
    Array,
    Graph,
    has_other_readers,
    is_float,
    names_of,
    rewire,
    sole_reader,
)
from deepinv.modules.conv_patches import ConvGeometry

CONVOLUTIONS = ("Conv", "ConvTranspose")
LAYER_TYPES = (*CONVOLUTIONS, "Gemm", "MatMul")


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer. The bias of a MatMul is the constant of the Add after it.

    ``input``, ``output``, ``weight_name`` and ``bias_name`` are the names of its tensors.
    """

    graph: Graph
    node: ir.Node
    bias_node: ir.Node | None  # the Add after a MatMul

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def last_node(self) -> ir.Node:
        """The node that adds the bias, and writes the layer's output."""
        return self.bias_node or self.node

    @property
    def input(self) -> str:
        return self.node.inputs[0].name

    @property
    def output(self) -> str:
        return self.last_node.outputs[0].name

    @property
    def weight_name(self) -> str:
        return self.node.inputs[1].name

    @property
    def weight(self) -> Array:
        return self.graph.constants[self.weight_name]

    @property
    def bias_name(self) -> str | None:
        inputs = self.node.inputs[2:] if self.bias_node is None else self.bias_node.inputs
        for name in names_of(inputs):
            if name in self.graph.constants:
                return name
        return None

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def is_transposed(self) -> bool:
        return self.node.op_type == "ConvTranspose"

    @property
    def groups(self) -> int:
        """The groups of the layer's matrix. A transposed convolution's is taken as one."""
        return 1 if self.is_transposed else self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def output_axis(self) -> int:
        """The weight's axis of output channels."""
        is_first = self.node.op_type == "Conv" or self.node.attributes.get_int("transB", 0)
        return 0 if is_first else 1

    @property
    def output_channels(self) -> int:
        return self.weight.shape[self.output_axis]

    @property
    def width(self) -> int:
        """The number of weights for each output channel."""
        return self.weight.size // self.output_channels

    @property
    def channel_axis(self) -> int:
        """The axis of channels in the layer's input and output."""
        return 1 if self.is_convolution else -1

    def geometry(self, input_shape: Sequence[int]) -> ConvGeometry:
        """The kernel, strides, dilations and padding, for an input of this shape."""
        if not self.is_convolution:
            return ConvGeometry()
        attributes = self.node.attributes
        kernel = self.weight.shape[2:]
        axes = len(kernel)
        strides = attributes.get_ints("strides", [1] * axes)
        dilations = attributes.get_ints("dilations", [1] * axes)
        pads = attributes.get_ints("pads", [0] * 2 * axes)  # before each axis, then after each
        auto_pad = attributes.get_string("auto_pad", "NOTSET")
        padding = []  # as F.pad takes it, from the last axis on
        for axis in reversed(range(axes)):
            before, after = pads[axis], pads[axes + axis]
            if auto_pad.startswith("SAME"):
                reach = (kernel[axis] - 1) * dilations[axis]
                total = max(reach - (input_shape[2 + axis] - 1) % strides[axis], 0)
                before = total // 2 if auto_pad == "SAME_UPPER" else math.ceil(total / 2)
                after = total - before
            padding += [before, after]
        return ConvGeometry(kernel, strides, dilations, padding, self.groups)

    def matrix(self) -> Tensor:
        """The weights as (groups, outputs of a group, width), and the bias as one more column.

        The bias of a transposed convolution is left out, since it is never fitted.
        """
        weight = torch.tensor(self.weight).movedim(self.output_axis, 0)
        bias = None
        if self.bias_name and not self.is_transposed:
            bias = torch.tensor(self.graph.constants[self.bias_name])
        return ConvGeometry(groups=self.groups).matrix(weight, bias)

    def store(self, matrix: Tensor) -> None:
        """Set the weights and the bias from a tensor in the form that ``matrix`` gives."""
        rows = matrix.flatten(0, 1).float().cpu().numpy()
        swapped_shape = self.weight.swapaxes(0, self.output_axis).shape  # with the outputs first
        weight = rows[:, : self.width].reshape(swapped_shape).swapaxes(0, self.output_axis)
        self.graph.constants[self.weight_name] = np.ascontiguousarray(weight)
        if self.bias_name and not self.is_transposed:
            self.graph.constants[self.bias_name] = rows[:, -1].copy()

    def scale_outputs(self, factors: Array) -> None:
        """Multiply each output channel by its factor."""
        self.store(self.matrix() * torch.from_numpy(factors).view(self.groups, -1, 1))

    def scale_inputs(self, factors: Array) -> None:
        """Multiply the weights on each input channel by its factor."""
        kernel_size = math.prod(self.weight.shape[2:])
        by_group = torch.from_numpy(factors).view(self.groups, 1, -1)
        matrix = self.matrix()
        matrix[..., : self.width] *= by_group.repeat_interleave(kernel_size, -1)
        self.store(matrix)


def _is_layer(node: ir.Node, graph: Graph) -> bool:
    if node.op_type not in LAYER_TYPES or node.domain:
        return False
    source, weight_name, *bias_names = names_of(node.inputs)
    parameters = [graph.constants.get(name) for name in (weight_name, *bias_names)]
    if source in graph.constants or not all(map(is_float, parameters)):
        return False
    if node.op_type in CONVOLUTIONS:
        return True
    weight, *biases = graph.constant_inputs(node)
    is_bias_a_row = all(bias.ndim < 2 or len(bias) == 1 for bias in biases)
    return weight.ndim == 2 and is_bias_a_row and not node.attributes.get_int("transA", 0)


def _bias_node(node: ir.Node, graph: Graph) -> ir.Node | None:
    """The Add that gives each output channel of a MatMul a constant."""
    if node.op_type != "MatMul":
        return None
    addition = sole_reader(node.outputs[0], "Add")
    if addition is None:
        return None
    (weight,) = graph.constant_inputs(node)
    shapes = [constant.shape for constant in graph.constant_inputs(addition)]
    return addition if shapes == [weight.shape[1:]] else None


def find_layers(graph: Graph, *, with_excluded: bool = False) -> list[Layer]:
    """The layers in the order of execution, by default without those in ``graph.excluded``."""
    return [
        Layer(graph, node, _bias_node(node, graph))
        for node in graph.nodes
        if _is_layer(node, graph) and (with_excluded or node.name not in graph.excluded)
    ]


def _copy_constant(layer: Layer, reader: ir.Node, name: str) -> None:
    """Let ``reader``, a node of the layer, read a copy of its own of the constant ``name``."""
    graph = layer.graph
    private = graph.set_constant(f"{name}@{layer.name}", graph.constants[name])
    rewire(reader, graph.nodes.initializers[name], private)


def _make_bias_plain(layer: Layer) -> None:
    """Give a Conv or Gemm a vector as its bias, and fold the factors alpha and beta of a Gemm."""
    graph, node = layer.graph, layer.node
    bias = np.zeros(layer.output_channels, np.float32)
    if layer.bias_name:
        bias += node.attributes.get_float("beta", 1) * graph.constants[layer.bias_name].ravel()
    constant = graph.set_constant(layer.bias_name or f"{layer.name}/bias", bias)
    node.resize_inputs(3)
    node.replace_input_with(2, constant)
    if "alpha" in node.attributes:
        graph.set_constant(layer.weight_name, node.attributes.get_float("alpha") * layer.weight)
    for factor in ("alpha", "beta"):
        if factor in node.attributes:
            node.attributes[factor] = ir.AttrFloat32(factor, 1.0)


def normalize_layers(graph: Graph) -> None:
    """Give each layer constants of its own, and each Conv and Gemm a plain vector as its bias."""
    constants = graph.nodes.initializers
    shared = {name for name, tensor in constants.items() if has_other_readers(tensor)}
    for layer in find_layers(graph):
        if layer.weight_name in shared:
            _copy_constant(layer, layer.node, layer.weight_name)
        if layer.bias_name and layer.bias_name in shared:
            _copy_constant(layer, layer.last_node, layer.bias_name)
        if layer.node.op_type in ("Conv", "Gemm"):
            _make_bias_plain(layer)
