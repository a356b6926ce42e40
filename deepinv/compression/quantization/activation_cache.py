"""Run a graph up to one node after another, without starting from the images each time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from deepinv.compression.least_squares.views import Views
from deepinv.models.onnx_export import OnnxModule, feed

_KEPT_PER_IMAGE = 2**21  # bytes

Values = dict[str, Any]


class ActivationCache:
    """Keeps, for each batch, the values that were alive before the last node that it reached.

    The nodes before that one must not change any more.
    """

    def __init__(self, model: onnx.ModelProto, views: Views) -> None:
        self._model, self.views = model, views
        self._kept: dict[int, Values] = {}

    def _part(self, given: Values, wanted: list[str]) -> OnnxModule:
        model, needed, nodes = self._model, set(wanted), []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output) - given.keys():
                needed.update(node.input)
                nodes.append(node)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(one.dtype), None)
            for name, one in given.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in wanted]
        constants = [one for one in model.graph.initializer if one.name in needed]
        graph = helper.make_graph(nodes[::-1], "part", inputs, outputs, constants)
        part = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=model.ir_version
        )
        return OnnxModule(part.SerializeToString())

    def through(self, output: str, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The input and output of the node that gives ``output``, for this rank's batches."""
        nodes = list(self._model.graph.node)
        index = next(index for index, node in enumerate(nodes) if output in node.output)
        earlier = {"images", *(name for node in nodes[:index] for name in node.output if name)}
        alive = sorted(earlier.intersection(k for node in nodes[index:] for k in node.input))
        parts: dict[tuple[str, ...], OnnxModule] = {}
        for start in self.views.starts(count):
            values = self._kept.get(start) or feed(self.views.at(start))
            wanted = [name for name in (*alive, output) if name not in values]
            if tuple(values) not in parts:
                parts[tuple(values)] = self._part(values, wanted)
            results = parts[tuple(values)].session.run(None, values)
            values = values | dict(zip(wanted, results, strict=True))
            sizes = [
                values[k].nbytes if isinstance(values[k], np.ndarray) else np.inf for k in alive
            ]
            if sum(sizes) <= _KEPT_PER_IMAGE * self.views.batch_size:
                self._kept[start] = {name: values[name] for name in alive}
            yield torch.from_numpy(values[nodes[index].input[0]]), torch.from_numpy(values[output])
