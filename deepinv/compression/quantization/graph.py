"""An ONNX graph in a form that is cheap to copy, to edit and to run in parts."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from deepinv.execution.allocator import release_freed_memory
from deepinv.models.onnx.runtime import Feed, open_session

Array = NDArray[Any]
Values = dict[str, Array]

_ABOUT = "doc_string", "domain", "model_version"
_GROWTH = 2**28  # bytes. The results that are kept leave holes that later ones do not fit into


def attributes(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, with those that its branches or its loop body take from outside."""
    inner = (k for one in node.attribute for child in one.g.node for k in reads(child))
    return [name for name in (*node.input, *inner) if name]


def rewire(node: NodeProto, old: str, new: str) -> None:
    node.input[:] = [new if name == old else name for name in node.input]


def _known_shape(value: Array | list[Array]) -> tuple[int | None, ...]:
    """The rank alone, but for a vector of integers, whose length shape inference may need."""
    if isinstance(value, list):
        return ()
    return value.shape if value.ndim == 1 and value.dtype == np.int64 else (None,) * value.ndim


def _declaration(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    """A graph's input that takes tensors, or sequences of them, of the same type as ``value``."""
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, kind, None)
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, kind, _known_shape(value))


@dataclass
class Graph:
    """Nodes in the order of execution, and constants. ``shell`` is the model without either.

    Copies share their arrays, so a constant is replaced and never changed in place.
    """

    nodes: list[NodeProto]
    constants: Values
    shell: onnx.ModelProto
    feed: Feed
    excluded: frozenset[str] = frozenset()  # the nodes that must stay as they are, in float

    @classmethod
    def of(cls, model: onnx.ModelProto, feed: Feed | None = None) -> "Graph":
        """``model``, in which every node has a name of its own."""
        nodes, taken = copy.deepcopy(list(model.graph.node)), set()
        for index, node in enumerate(nodes):
            if not node.name or node.name in taken:
                node.name = f"{node.name or node.op_type}_{index}"
            taken.add(node.name)
        constants = {one.name: numpy_helper.to_array(one) for one in model.graph.initializer}
        inputs = [one for one in model.graph.input if one.name not in constants]
        shell = helper.make_model(
            helper.make_graph([], model.graph.name or "model", inputs, model.graph.output),
            opset_imports=model.opset_import,
            ir_version=model.ir_version,
            functions=model.functions,
            producer_name="deepinv",
            **{key: getattr(model, key) for key in _ABOUT if model.HasField(key)},
        )
        shell.metadata_props.extend(model.metadata_props)
        shell.graph.metadata_props.extend(model.graph.metadata_props)
        if model.graph.doc_string:
            shell.graph.doc_string = model.graph.doc_string
        return cls(nodes, constants, shell, feed or Feed.of(model.graph))

    def copy(self) -> "Graph":
        return replace(self, nodes=copy.deepcopy(self.nodes), constants=dict(self.constants))

    @property
    def input(self) -> str:
        """The one that takes images."""
        return self.feed.name

    @property
    def inputs(self) -> list[str]:
        return [one.name for one in self.shell.graph.input]

    @property
    def outputs(self) -> list[str]:
        return [one.name for one in self.shell.graph.output]

    def position(self, node: NodeProto) -> int:
        return [one.name for one in self.nodes].index(node.name)

    def producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    def readers(self) -> dict[str, list[NodeProto]]:
        """The nodes that read each tensor. The graph's outputs have a reader of type Output."""
        readers = defaultdict(list)
        for node in (*self.nodes, helper.make_node("Output", self.outputs, [])):
            for name in dict.fromkeys(reads(node)):
                readers[name].append(node)
        return readers

    def model(
        self, given: Mapping[str, Array] | None = None, wanted: Sequence[str] | None = None
    ) -> onnx.ModelProto:
        """The whole model, or the part that computes ``wanted`` from tensors like ``given``."""
        model = copy.deepcopy(self.shell)
        graph, needed, nodes = model.graph, set(wanted or self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output).difference(given or ()):
                needed.update(reads(node))
                nodes.append(node)
        graph.node.extend(reversed(nodes))
        graph.initializer.extend(
            numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
            if name in needed
        )
        if given is not None:
            del graph.input[:]
            graph.input.extend(_declaration(name, value) for name, value in given.items())
        if wanted is not None:
            del graph.output[:]
            graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
        return model


class Probe:
    """Computes the ``wanted`` tensors of a graph, with quantizers simulated in float."""

    def __init__(self, graph: Graph, wanted: Sequence[str]) -> None:
        self._graph, self._wanted = graph, list(dict.fromkeys(wanted))
        self._sessions: dict[object, Any] = {}

    def __call__(self, given: Values) -> Values:
        release_freed_memory(_GROWTH)
        missing = [name for name in self._wanted if name not in given]
        key = tuple((name, _known_shape(value)) for name, value in given.items())
        if missing and key not in self._sessions:
            file = self._graph.model(given, missing).SerializeToString()
            self._sessions[key] = open_session(file, simulate=True)
        results = self._sessions[key].run(None, given) if missing else []
        values = given | dict(zip(missing, results, strict=True))
        return {name: values[name] for name in self._wanted}


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32
