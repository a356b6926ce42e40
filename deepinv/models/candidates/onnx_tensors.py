"""Find a float graph's tensors again in the file that a quantizer made of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx

# In its QOperator form, ONNX Runtime's quantizer replaces a tensor by three with these suffixes.
_INTEGER_PARTS = ("_quantized", "_scale", "_zero_point")
_ROUNDINGS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")


class FloatTensors:
    """Gives the real values of a ``model``'s tensors, and adds to it the nodes that this takes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        nodes = model.graph.node
        self._producers = {output: node for node in nodes for output in node.output}
        self._names = {*self._producers, *(tensor.name for tensor in model.graph.initializer)}
        self._readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input[:1]:
                self._readers[name].append(node)

    def has(self, name: str) -> bool:
        return name in self._producers or {name + part for part in _INTEGER_PARTS} <= self._names

    def _read_by(self, operator: str, name: str) -> str | None:
        """The output of the first such ``operator`` that takes the tensor of that ``name``."""
        outputs = (node.output[0] for node in self._readers[name] if node.op_type == operator)
        return next(outputs, None)

    def _add(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"{inputs[0]}/compared/{len(self._model.graph.node)}"
        node = onnx.helper.make_node(operator, inputs, [output], **attributes)
        self._model.graph.node.append(node)
        return output

    def find(self, name: str) -> str:
        """The tensor in which the next layer gets the values of ``name``.

        That is the one after any quantizer, which may also have taken over the work of a ReLU.
        """
        if name not in self._producers:
            return self._add("DequantizeLinear", [name + part for part in _INTEGER_PARTS])
        integers = self._read_by("QuantizeLinear", name)
        if integers is None:
            return name
        return self._read_by("DequantizeLinear", integers) or name

    def with_exact_softmax(self, name: str) -> str:
        """``name``, or if that is a rounded softmax, a tensor with the same softmax in float32."""
        node = self._producers.get(name)
        while node is not None and node.op_type in _ROUNDINGS:
            node = self._producers.get(node.input[0])
        if node is None or node.op_type not in ("Softmax", "QLinearSoftmax"):
            return name
        if node.op_type == "Softmax":
            logits = self._add("Cast", node.input, to=onnx.TensorProto.FLOAT)
        else:
            logits = self._add("DequantizeLinear", node.input[:3])
        axis = {entry.name: entry.i for entry in node.attribute if entry.name == "axis"}
        return self._add("Softmax", [logits], **axis)

    def model_returning(self, names: Sequence[str]) -> onnx.ModelProto:
        del self._model.graph.output[:]
        self._model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return self._model
