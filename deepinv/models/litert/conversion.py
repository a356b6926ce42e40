"""Write an ONNX graph, in float or with quantizers, as a ``.tflite`` file."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from deepinv.errors import UserError
from deepinv.models.litert import flatbuffer, tensors
from deepinv.models.litert.fixed_graph import (
    FixedGraph,
    dequantizer_of,
    fixed_for,
    sole_reader,
    structure_of,
    varying_nodes,
)
from deepinv.models.litert.operators.call import Call, Constant, Untranslatable
from deepinv.models.litert.operators.table import TRANSLATIONS, Integers
from deepinv.models.litert.tensors import FLOAT, Array, Grid, Tensor
from deepinv.models.litert.values import NHWC, Value
from deepinv.models.onnx.opsets import opset_of
from deepinv.models.onnx.runtime import is_channels_last

OPSET = 20  # the first with Gelu. The translations read nodes as it defines them
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_UINT8_OFFSET = 128  # a UINT8 code stands for the same number as an INT8 code that is so much less


class Example(NamedTuple):
    """Values for all of a graph's ``inputs``, whose shapes the file gets. One is the ``images``."""

    inputs: Mapping[str, Array]
    images: str

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.inputs[self.images].shape[1:])


def _check_operators(nodes: list[ir.Node]) -> None:
    known = {*TRANSLATIONS, *_QUANTIZERS}
    unknown = [node for node in nodes if node.domain or node.op_type not in known]
    if unknown:
        counts = Counter(node.op_type for node in unknown)
        listed = ", ".join(f"{op_type} ({count} node(s))" for op_type, count in counts.items())
        raise UserError(f"there is no translation to LiteRT of {listed}")


class _Translator:
    """Translates a graph's nodes in order, and keeps the ``values`` that they give."""

    def __init__(self, fixed: FixedGraph, *, integer_only: bool) -> None:
        self._fixed = fixed
        self._integer_only = integer_only
        self.values: dict[ir.Value, Value] = {}

    def _grid_of(self, quantizer: ir.Node) -> Grid:
        scale, zero = (self._fixed.constants[value] for value in quantizer.inputs[1:])
        offset = _UINT8_OFFSET if zero.dtype == np.uint8 else 0
        return Grid(scale.item(), zero.item() - offset)

    def _output_grid(self, node: ir.Node) -> Grid | None:
        """That of the quantizer which alone reads the node's output, perhaps after a rectifier."""
        output = node.outputs[0]
        if rectifier := sole_reader(output, "Relu", "Clip"):
            output = rectifier.outputs[0]
        quantizer = sole_reader(output, "QuantizeLinear")
        return None if quantizer is None else self._grid_of(quantizer)

    def _steps(self, weight: ir.Value) -> Array | None:
        """The steps of a constant that is stored with one for each channel."""
        dequantizer = dequantizer_of(weight)
        if dequantizer is None or self._fixed.constants[dequantizer.inputs[1]].ndim == 0:
            return None
        shape = [1] * self._fixed.constants[weight].ndim
        shape[dequantizer.attributes.get_int("axis", 1)] = -1
        return self._fixed.constants[dequantizer.inputs[1]].reshape(shape)

    def input(self, tensor: ir.Value | None) -> Value | Constant | None:
        if tensor in self._fixed.constants:
            return Constant(self._fixed.constants[tensor], self._steps(tensor))
        return self.values.get(tensor)

    def _call(self, node: ir.Node, integers: Integers) -> Call:
        inputs, grid = [self.input(tensor) for tensor in node.inputs], self._output_grid(node)
        if integers is not Integers.ALWAYS:
            has_kernel = integers is Integers.FAST or (
                integers is Integers.SLOWLY and self._integer_only
            )
            reads_integers = all(x.grid for x in inputs if isinstance(x, Value))
            if not (has_kernel and reads_integers and grid):
                inputs = [x.on_grid(None) if isinstance(x, Value) else x for x in inputs]
                grid = None
        return Call(
            inputs=inputs,
            attributes={name: attribute.value for name, attribute in node.attributes.items()},
            shapes=[self._fixed.shapes[output] for output in node.outputs if output.name],
            grid=grid,
            is_only_reader=sole_reader(node.inputs[0]) is node,
        )

    def translate(self, node: ir.Node) -> None:
        if node.op_type == "QuantizeLinear":
            results = [self.values[node.inputs[0]].on_grid(self._grid_of(node))]
        elif node.op_type == "DequantizeLinear":  # left to the readers that need float
            results = [self.values[node.inputs[0]]]
        else:
            translation = TRANSLATIONS[node.op_type]
            call = self._call(node, translation.integers)
            try:
                call.check_fixed_size(translation.size_input)
                written = translation.write(call)
            except Untranslatable as use:
                raise UserError(
                    f"there is no translation to LiteRT of a {node.op_type} node {use}, "
                    f"as {node.name or node.outputs[0].name} is"
                ) from None
            results = [written] if isinstance(written, Value) else written
        self.values.update(zip(node.outputs, results, strict=False))


def _input_value(name: str, example: Example) -> Value:
    array = example.inputs[name]
    if name != example.images:
        return Value.plain(Tensor(array.shape, array.dtype))
    if example.is_channels_last:
        return Value.plain(Tensor(array.shape, FLOAT))
    return Value(Tensor(array.transpose(NHWC).shape, FLOAT), NHWC)


def _output_tensor(output: Value | Constant | None, taken: list[Tensor]) -> Tensor:
    """The output in ONNX's shape and type, as a tensor that is not one of those ``taken``."""
    assert output is not None
    value = Value.constant(output.values) if isinstance(output, Constant) else output
    tensor = value.in_plain_order().on_grid(None).tensor
    if tensor.producer is not None and tensor not in taken:
        return tensor
    return tensors.moved("RESHAPE", [tensor, tensors.integers(tensor.shape)], tensor.shape)


def convert(
    model: onnx.ModelProto,
    example: Example,
    metadata: Mapping[str, bytes] | None = None,
    *,
    integer_only: bool = False,
) -> bytes:
    """The file that computes what ``model`` does, for inputs in the shapes of the ``example``.

    It takes the images as NHWC floats, and its outputs have the names, order and shapes of the
    model's. A node between quantizers computes in integers if LiteRT has a fast kernel for it, and
    with ``integer_only`` if it has any.
    """
    assert opset_of(model) >= OPSET
    structure = structure_of(model)
    _check_operators(varying_nodes(structure.graph))
    fixed = fixed_for(structure, example.inputs)
    translator = _Translator(fixed, integer_only=integer_only)
    inputs = {}
    for declared in fixed.graph.inputs:
        if declared.name in example.inputs:
            translator.values[declared] = _input_value(declared.name, example)
            inputs[declared.name] = translator.values[declared].tensor
    for node in fixed.nodes:
        translator.translate(node)
    outputs: dict[str, Tensor] = {}
    for declared in fixed.graph.outputs:
        outputs[declared.name] = _output_tensor(translator.input(declared), list(outputs.values()))
    return flatbuffer.serialize(inputs, outputs, metadata or {})
