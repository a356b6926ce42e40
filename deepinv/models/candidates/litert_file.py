"""A candidate in a ``.tflite`` file, which LiteRT runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinv.models.candidates.runtime import Input, Runtime, count_weights
from deepinv.models.litert import package
from deepinv.models.litert.runtime import LiteRtModule, feeding_of


def _constant_shapes(model: Any) -> list[list[int]]:
    """Those of the main graph's tensors that are no input, and that no operator writes."""
    graph = model.subgraphs[0]
    computed = {*graph.inputs, *(index for node in graph.operators for index in node.outputs)}
    constants = (tensor for index, tensor in enumerate(graph.tensors) if index not in computed)
    return [list(map(int, tensor.shape)) for tensor in constants if tensor.shape is not None]


def _last_softmax(model: Any, output: int) -> Any:
    """The softmax of which the tensor ``output`` is a rounded copy, or else ``None``."""
    operators = package.schema().BuiltinOperator
    for node in reversed(model.subgraphs[0].operators):
        if output not in node.outputs:
            continue
        entry = model.operatorCodes[node.opcodeIndex]
        operator = max(entry.builtinCode, entry.deprecatedBuiltinCode)  # old files have the second
        if operator == operators.SOFTMAX:
            return node
        if operator not in (operators.QUANTIZE, operators.DEQUANTIZE):
            return None
        output = node.inputs[0]
    return None


def _return_instead(model: Any, old: int, new: int) -> None:
    """Make the tensor ``new`` an output of the main graph, in the place of ``old``."""
    graph = model.subgraphs[0]
    graph.outputs = [new if index == old else index for index in graph.outputs]
    graph.tensors[new].name = graph.tensors[old].name
    for signature in model.signatureDefs or ():
        for entry in signature.outputs:
            if signature.subgraphIndex == 0 and entry.tensorIndex == old:
                entry.tensorIndex = new


class LiteRtFile(Runtime):
    """``softmaxes`` names the outputs that are still to get a softmax, each with its factor."""

    name = "LiteRT"

    def __init__(
        self, file: bytes, *, threads: int | None = None, softmaxes: Mapping[str, float] = {}
    ) -> None:
        self._module = LiteRtModule(file, threads=threads)
        self._softmaxes = softmaxes
        self.inputs = [
            Input(port.name, port.shape, np.dtype("float32") if port.scale else port.dtype)
            for port in self._module.inputs
        ]
        self.files = [file]
        self.weights = count_weights(_constant_shapes(self._unpacked()))
        self.feeding = feeding_of(file)

    def _unpacked(self) -> Any:
        return package.schema().ModelT.InitFromPackedBuf(self.files[0])

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        arrays = self._module.run({name: x.cpu().numpy() for name, x in inputs.items()})
        names = [port.name for port in self._module.outputs]
        outputs = dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        for name, factor in self._softmaxes.items():
            outputs[name] = (factor * outputs[name].float()).softmax(-1)
        return outputs

    def with_exact_softmax(self) -> "LiteRtFile":
        import flatbuffers  # which comes with LiteRT

        model, softmaxes = self._unpacked(), {}
        for port in self._module.outputs:
            softmax = _last_softmax(model, port.tensor_index)
            if softmax is not None:
                _return_instead(model, port.tensor_index, softmax.inputs[0])
                softmaxes[port.name] = softmax.builtinOptions.beta
        if not softmaxes:
            return self
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return LiteRtFile(bytes(builder.Output()), softmaxes=softmaxes)

    def for_timing(self) -> "LiteRtFile":
        return LiteRtFile(self.files[0], threads=1)
