"""Find a float graph's tensors again in the file that a quantizer made of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx

# In its QOperator form, ONNX Runtime's quantizer replaces a tensor by three with these suffixes.
_INTEGER_PARTS = ("_quantized", "_scale", "_zero_point")
_ROUNDINGS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")
_REARRANGEMENTS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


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

    def exact_softmax(self, name: str) -> str | None:
        """If ``name`` holds a softmax, a tensor with the same in float32 and without rounding."""
        node = self._producers.get(name)
        if node is None:
            return None
        if node.op_type in _ROUNDINGS:
            return self.exact_softmax(node.input[0])
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type in _REARRANGEMENTS:
            source = self.exact_softmax(node.input[0])
            return source and self._add(node.op_type, [source, *node.input[1:]], **attributes)
        if node.op_type == "Softmax":
            logits = self._add("Cast", node.input, to=onnx.TensorProto.FLOAT)
            return self._add("Softmax", [logits], **attributes)
        if node.op_type == "QLinearSoftmax":
            logits = self._add("DequantizeLinear", node.input[:3])
            return self._add("Softmax", [logits], axis=attributes.get("axis"))
        return None

    def model_returning(self, names: Sequence[str]) -> onnx.ModelProto:
        del self._model.graph.output[:]
        self._model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return self._model
