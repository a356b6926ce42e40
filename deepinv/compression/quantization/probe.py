"""Run a part of a graph in ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deepinv.compression.quantization.graph import Array, Arrays, Graph, is_float
from deepinv.execution.allocator import release_freed_memory
from deepinv.models.onnx.runtime import open_session

_RELEASE_AFTER_BYTES = 2**28  # results that are kept leave holes that later ones do not fit into
# A constant of up to so many values goes into the file itself, where shape inference can read it.
_MAX_INLINE_VALUES = 4096


def _declared_shape(value: Array | list[Array]) -> tuple[int | None, ...]:
    """A shape with free axes. A vector of integers keeps its length, for shape inference."""
    if isinstance(value, list):
        return ()
    if value.ndim == 1 and value.dtype == np.int64:
        return value.shape
    return (None,) * value.ndim


def _declaration(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    """A graph's input that takes tensors, or sequences of them, of the same type as ``value``."""
    if isinstance(value, list):
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, _declared_shape(value))


def _placeholder(name: str, weight: Array) -> onnx.TensorProto:
    """An initializer whose values a session gets from memory."""
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=weight.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="memory")
    return tensor


def _open(model: onnx.ModelProto, constants: Arrays) -> Any:
    """A session of ``model``. It gets large weights from memory, as serialising them is slow."""
    weights = {}
    for name, array in constants.items():
        if is_float(array) and array.size > _MAX_INLINE_VALUES:
            weights[name] = array
            model.graph.initializer.append(_placeholder(name, array))
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return open_session(model.SerializeToString(), simulate=True, weights=weights)


class Probe:
    """Computes the ``wanted`` tensors of a graph, with quantizers simulated in float."""

    def __init__(self, graph: Graph, wanted: Sequence[str]) -> None:
        self._graph = graph
        self._wanted = list(dict.fromkeys(wanted))
        self._sessions: dict[object, Any] = {}

    def _session(self, given: Arrays, missing: Sequence[str]) -> Any:
        signature = tuple((name, _declared_shape(value)) for name, value in given.items())
        if signature not in self._sessions:
            inputs = [_declaration(name, value) for name, value in given.items()]
            outputs = [helper.make_empty_tensor_value_info(name) for name in missing]
            self._sessions[signature] = _open(*self._graph.part(inputs, outputs))
        return self._sessions[signature]

    def __call__(self, given: Arrays) -> Arrays:
        """The wanted tensors, from the graph's inputs or from any later tensors that suffice."""
        release_freed_memory(_RELEASE_AFTER_BYTES)
        known = dict(given)
        missing = [name for name in self._wanted if name not in given]
        if missing:
            results = self._session(given, missing).run(None, given)
            known.update(zip(missing, results, strict=True))
        return {name: known[name] for name in self._wanted}
