"""The float ONNX graph of an ``ImageModel``, with how it is fed and read."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import error_context
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.export import OnnxModule, export_graph, simplify
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.modules.outputs import Output, tensors_of
from deepinv.torch_internals import pytree


class _Flattened(nn.Module):
    """A model whose output is a flat tuple, as that of an ONNX graph is."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_of(self.model(images)))


class ExportedGraph:
    """The graph of a PyTorch model, which takes RGB images in [0, 1]."""

    def __init__(self, model: ImageModel, example: Tensor) -> None:
        with torch.no_grad():
            leaves, self._structure = pytree.tree_flatten_with_path(model(example))
        paths = (
            ".".join(str(getattr(k, "key", getattr(k, "idx", ""))) for k in path)
            for path, _ in leaves
        )
        single = {"embedding": "embedding", "raw": "output"}.get(model.kind.name, "logits")
        names = [f"output_{path}" if path[:1].isdigit() else path or single for path in paths]
        with error_context("the model cannot be exported to ONNX"):
            self.graph = export_graph(
                _Flattened(model) if leaves[0][0] else model, example, tuple(names)
            )

    def feed(self, images: Tensor) -> Tensor:
        return images

    def read(self, outputs: Sequence[Tensor], images: Tensor) -> Output:
        return pytree.tree_unflatten(list(outputs), self._structure)


class ImportedGraph:
    """The graph of the user's own ONNX file, whose inputs and outputs stay as they are."""

    def __init__(self, model: ImageModel, network: OnnxNetwork) -> None:
        self._model, self._network = model, network
        self.graph = simplify(onnx.load_from_string(network.file))

    def feed(self, images: Tensor) -> Tensor:
        return self._network.as_input(self._model.normalise(images.to(self._model.mean)))

    def read(self, outputs: Sequence[Tensor], images: Tensor) -> Output:
        return self._model.read(outputs[0] if len(outputs) == 1 else tuple(outputs), images)


class RuntimeModel(nn.Module):
    """An ONNX ``file`` in ONNX Runtime, as a module from RGB images in [0, 1] to outputs."""

    def __init__(self, file: bytes, source: ExportedGraph | ImportedGraph) -> None:
        super().__init__()
        self.file, self.runtime, self._source = file, OnnxModule(file), source

    def forward(self, images: Tensor) -> Output:
        return self._source.read(tensors_of(self.runtime(self._source.feed(images))), images)


def graph_of(model: ImageModel, example: Tensor) -> ExportedGraph | ImportedGraph:
    if isinstance(model.network, OnnxNetwork):
        return ImportedGraph(model, model.network)
    return ExportedGraph(model, example)
