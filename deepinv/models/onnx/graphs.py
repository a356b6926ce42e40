"""The float ONNX graph of an ``ImageModel``, with how it is fed and read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from torch import Tensor

from deepinv.errors import error_context
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.onnx.export import check_graph, export_graph, simplify
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.runtime import Feed, OnnxModule
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.structure import with_tensors
from deepinv.modules.outputs import tensors_of


def _output_names(outputs: Outputs) -> list[str]:
    if (bare := outputs.heads.get("")) is None:
        return [f"output_{k}" if k[0].isdigit() or k == "images" else k for k in outputs.heads]
    return ["probabilities" if bare.ends_in in ("softmax", "sigmoid") else outputs.kind.onnx_name]


class ModelGraph:
    """A graph that returns what ``model``'s original does.

    That of a PyTorch model takes RGB images in [0, 1], and the user's own file keeps its input.
    """

    def __init__(
        self, model: ImageModel, example: Tensor, opset: int | None = None, fixed_size: bool = False
    ) -> None:
        self._model, self.outputs = model, replace(model.outputs, sources=None)
        if isinstance(network := model.network, OnnxNetwork):
            self.graph = simplify(onnx.load_from_string(network.file), opset)
            self.inputs = network.runtime.feed
            check_graph(self.graph, network.runtime, [self.feed(example[:1])], self.inputs)
            return
        with error_context("the model cannot be exported to ONNX"):
            flat = model.returning(Outputs.as_tuple)
            names = _output_names(self.outputs)
            self.graph = export_graph(flat, example, names, opset, fixed_size=fixed_size)
        self.inputs = Feed.of(self.graph.graph)

    def feed(self, images: Tensor) -> Tensor:
        if isinstance(network := self._model.network, OnnxNetwork):
            return network.as_input(self._model.normalise(images.to(self._model.mean)))
        return images

    def assemble(self, tensors: Sequence[Tensor]) -> Any:
        """The graph's outputs in the original's tuple, dict or object."""
        return with_tensors(self.outputs.form, dict(zip(self.outputs.heads, tensors, strict=True)))


class RuntimeModel(ModelBase):
    """An ONNX ``file`` in ONNX Runtime, as a module from RGB images in [0, 1] to outputs."""

    def __init__(self, file: bytes, source: ModelGraph, *, exact: bool = False) -> None:
        super().__init__(source.outputs)
        self.file, self._source = file, source
        self.runtime = OnnxModule(file, feed=source.inputs, exact=exact)

    def run(self, images: Tensor) -> Any:
        return self._source.assemble(tensors_of(self.runtime(self._source.feed(images))))
