"""Refit and round the weights of an ONNX graph, layer by layer."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from deepinv.compression.least_squares.regression import WIDEST, Regression
from deepinv.compression.quantization.activation_cache import ActivationCache
from deepinv.compression.quantization.gptq_rounding import QParams, choose_qparams, round_weights
from deepinv.core.conv_patches import ConvGeometry
from deepinv.distributed.collectives import all_gather_objects, gather
from deepinv.distributed.launch import World

DAMPING = 0.01
_ROWS_PER_WEIGHT, _FEWEST_VIEWS, _MOST_VIEWS = 8, 64, 512


def _tensor(constant: onnx.TensorProto) -> Tensor:
    return torch.tensor(numpy_helper.to_array(constant))


@dataclass(frozen=True)
class Layer:
    """A node that is a matrix product. ``axis`` is that of its weight's output channels."""

    node: onnx.NodeProto
    weight: onnx.TensorProto
    bias: onnx.TensorProto | None
    geometry: ConvGeometry
    axis: int

    def matrix(self) -> Tensor:
        bias = None if self.bias is None else _tensor(self.bias)
        return self.geometry.matrix(_tensor(self.weight).movedim(self.axis, 0), bias)

    def store(self, matrix: Tensor) -> None:
        rows, old = matrix.flatten(0, 1).float().cpu(), _tensor(self.weight).movedim(self.axis, 0)
        weight = rows[:, : old[0].numel()].reshape(old.shape).movedim(0, self.axis)
        for constant, value in ((self.weight, weight), (self.bias, rows[:, -1])):
            if constant is not None:
                constant.CopyFrom(
                    numpy_helper.from_array(value.contiguous().numpy(), constant.name)
                )


def _layer(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> Layer | None:
    given = [constants.get(name) for name in node.input[1:] if name]
    if not given or any(one is None for one in given):
        return None
    weight, bias, *_ = *given, None
    assert weight is not None
    options = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    if node.op_type == "Conv" and options.get("auto_pad", b"NOTSET") == b"NOTSET":
        kernel = weight.dims[2:]
        pads = options.get("pads", [0] * 2 * len(kernel))
        padding = [pads[i + end] for i in reversed(range(len(kernel))) for end in (0, len(kernel))]
        stride, dilation = (options.get(key, [1] * len(kernel)) for key in ("strides", "dilations"))
        shape = ConvGeometry(kernel, stride, dilation, padding, options.get("group", 1))
        return Layer(node, weight, bias, shape, 0)
    axis = 1 - options.get("transB", 0)
    is_plain = (
        options.get("alpha", 1) == options.get("beta", 1) == 1 - options.get("transA", 0) == 1
    )
    if node.op_type != "Conv" and is_plain and len(weight.dims) == 2:
        fits = bias is None or list(bias.dims) == [weight.dims[axis]]
        return Layer(node, weight, bias, ConvGeometry(), axis) if fits else None
    return None


def find_layers(model: onnx.ModelProto) -> Iterator[Layer]:
    """In order. A layer that shares a constant with an earlier node gets a copy of its own."""
    constants = {one.name: one for one in model.graph.initializer}
    users = {name: node.output[0] for node in reversed(model.graph.node) for name in node.input}
    shared = {k for node in model.graph.node for k in node.input if users[k] != node.output[0]}
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and _layer(node, constants):
            for index, name in enumerate(node.input):
                if index and name in shared and name in constants:
                    twin = model.graph.initializer.add()
                    twin.CopyFrom(constants[name])
                    twin.name = node.input[index] = f"{name}@{node.output[0]}"
                    constants[twin.name] = twin
            yield _layer(node, constants)  # type: ignore[misc]


def round_layer(
    layer: Layer, bits: int, ours: ActivationCache, theirs: ActivationCache, world: World
) -> QParams:
    """Fit ``layer`` in ``ours`` to its output in ``theirs``, and put its weights on a grid.

    The fit makes up for the rounding of earlier layers. Every rank must call this.
    """
    group, device, name = world.group, world.device, layer.node.output[0]
    matrix, with_bias = layer.matrix().to(device).double(), layer.bias is not None
    count = matrix.shape[-1] - with_bias
    fit = Regression(matrix, with_bias) if count <= WIDEST else None
    # Deep layers have wide patches and few positions, so they need more views.
    rows = [layer.geometry.rows(output).shape[1] for _, output in theirs.through(name, 1)]
    positions = all_gather_objects(rows, group)[0][0] / theirs.views.batch_size
    views = min(max(int(_ROWS_PER_WEIGHT * count / positions), _FEWEST_VIEWS), _MOST_VIEWS)
    largest = matrix.new_zeros(())
    pairs = zip(ours.through(name, views), theirs.through(name, views), strict=True)
    for (x, output), (_, target) in pairs:
        largest = largest.clamp(min=float(x.abs().max()))
        if fit is not None:
            patches = layer.geometry.patches(x.to(device), with_bias)
            fit.add(patches, layer.geometry.rows((target - output).to(device)))
    energy = matrix.new_ones(())
    if fit is not None:
        fit.finish(group, DAMPING)
        matrix, energy = fit.solution(), fit.gram.diagonal(dim1=1, dim2=2)[:, None, :count]
    # The bias is stored in 32 bits, in units of the input's step times the weight's.
    input_step = gather(largest, group).max().clamp(min=1e-12) / 255
    finest = matrix[..., count:].abs().sum(-1, keepdim=True) / input_step / 2**26 + 1e-12
    grid = choose_qparams(matrix[..., :count], energy, bits, finest)
    if fit is None:
        matrix[..., :count] = grid.nearest(matrix[..., :count])
    layer.store(matrix if fit is None else round_weights(matrix, fit.gram, grid, count))
    return grid
