"""A candidate in an ONNX file, which ONNX Runtime runs."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from deepinv.models.candidates.onnx_tensors import FloatTensors
from deepinv.models.candidates.runtime import Input, Runtime, count_weights
from deepinv.models.onnx import tail
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.opsets import all_graphs
from deepinv.models.onnx.runtime import open_session, true_inputs

# ONNX Runtime's products with a K x N matrix, of which each stored byte holds several weights.
_PACKED_PRODUCTS = ("MatMulNBits", "MatMulBnb4")


def _input(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    shape = tuple(max(axis.dim_value, 0) for axis in tensor.shape.dim)
    return Input(value.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _weight_shapes(model: onnx.ModelProto) -> list[Sequence[int]]:
    """Those of its constants. A packed matrix has its true shape, and its scales are left out."""
    shapes: list[Sequence[int]] = []
    for graph in all_graphs(model.graph):
        by_name: dict[str, Sequence[int]] = {x.name: x.dims for x in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                by_name[node.output[0]] = node.attribute[0].t.dims
            elif node.op_type in _PACKED_PRODUCTS:
                sizes = {attribute.name: attribute.i for attribute in node.attribute}
                for name in node.input[2:]:
                    by_name.pop(name, None)
                by_name[node.input[1]] = (sizes["K"], sizes["N"])
        shapes += by_name.values()
    return shapes


def _as_tensor(output: Any) -> Any:
    """A file may also return strings, lists and dicts."""
    is_numeric = isinstance(output, np.ndarray) and output.dtype != object
    return torch.from_numpy(output) if is_numeric else output


class OnnxFile(Runtime):
    """``output_names`` replace those of the ``model``'s outputs.

    Unless it ``is_timed``, its integer kernels are exact on every processor, so that the verdict
    is on the file and not on this machine.
    """

    name = "ONNX Runtime"

    def __init__(
        self,
        model: onnx.ModelProto,
        output_names: Sequence[str] | None = None,
        *,
        is_timed: bool = False,
    ) -> None:
        self.model = model
        self.inputs = [_input(value) for value in true_inputs(model.graph)]
        self.output_names = list(output_names or (value.name for value in model.graph.output))
        self.files = [model.SerializeToString()]
        self.weights = count_weights(_weight_shapes(model))
        self._is_timed = is_timed

    @cached_property
    def _session(self) -> Any:
        if self._is_timed:
            return open_session(self.files[0], threads=1)
        return open_session(self.files[0], exact=True)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        arrays = {name: x.cpu().numpy() for name, x in inputs.items()}
        outputs = self._session.run(None, arrays)
        return dict(zip(self.output_names, map(_as_tensor, outputs), strict=True))

    def reading(self, names: Sequence[str]) -> "OnnxFile | None":
        tensors = FloatTensors(copy.deepcopy(self.model))
        if not all(map(tensors.has, names)):
            return None
        return OnnxFile(tensors.model_returning([tensors.find(name) for name in names]), names)

    def without_tail(self) -> Runtime:
        parts = tail.cut(self.model)
        body = None if parts is None else self.reading(parts.measured)
        return body or self

    def with_exact_softmax(self) -> "OnnxFile":
        if not any("Softmax" in node.op_type for node in self.model.graph.node):
            return self
        tensors = FloatTensors(copy.deepcopy(self.model))
        names = [value.name for value in self.model.graph.output]
        outputs = [tensors.exact_softmax(name) or name for name in names]
        return OnnxFile(tensors.model_returning(outputs), self.output_names)

    def for_timing(self) -> "OnnxFile":
        return OnnxFile(self.model, is_timed=True)

    def original_for_timing(self, network: nn.Module) -> "OnnxFile | None":
        if not isinstance(network, OnnxNetwork):
            return None
        return OnnxFile(onnx.load_from_string(network.file), is_timed=True)
