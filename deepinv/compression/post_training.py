"""Post-training quantization of an ``ImageModel``: its ONNX graph, its views, and the result."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from deepinv.compression.image_providers import ImageProvider
from deepinv.compression.quantization.quantizer import Quantizer
from deepinv.core.context import Context
from deepinv.core.outputs import Output, all_values, tensors_of
from deepinv.data.crops import random_crops
from deepinv.data.noise import example_images
from deepinv.errors import error_context
from deepinv.evaluation.cost import latencies
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx_export import OnnxModule, export_graph, simplify
from deepinv.models.onnx_import import OnnxNetwork
from deepinv.options import QuantizeOptions
from deepinv.torch_internals import pytree

_TINT = 0.3


def _own_name(text: str) -> str:
    """``text``, in which layers are named as in the user's network, without our wrappers."""
    return re.sub(r"(?<![\w.])(model\.)?network\.", "", text)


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


class PostTrainingQuantization:
    """The quantization of one model, on the images of any provider.

    Makes the graph at once, so that a model which cannot be quantized is refused before work.
    """

    def __init__(self, model: ImageModel, task: QuantizeOptions, context: Context) -> None:
        self._model, self._task, self._context = model, task, context
        self._source = (
            ImportedGraph(model, model.network)
            if isinstance(model.network, OnnxNetwork)
            else ExportedGraph(model, example_images(model, context))
        )
        self._quantizer = Quantizer(
            self._source.graph, weight_bits=task.weight_bits, target=task.target
        )

    def _measure(
        self, outputs: Sequence[Tensor], reference: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        kind = self._model.kind
        output, expected = (self._source.read(one, reference[0]) for one in (outputs, reference))
        return kind.distillation_loss(output, expected, 1.0), kind.fidelity(
            kind.agreement(output, expected)
        )

    def fit(
        self, provider: ImageProvider, say: Callable[[str], None]
    ) -> tuple[RuntimeModel, dict[str, Any]]:
        """The quantized model, and its figures for the summary. Every rank must call this."""

        def sample(name: str, indices: slice) -> Tensor:
            rng = self._context.rng.at("calibration", name)
            images = provider.sample(rng, indices)
            if name != "plain":
                images = random_crops(images, rng, indices, flip=self._task.flip, tint=_TINT)
            return self._source.feed(images)

        result = self._quantizer.fit(sample, self._measure, self._context.world, say)
        original = self._source.graph.SerializeToString()
        quantized, in_float = (RuntimeModel(one, self._source) for one in (result.file, original))
        x = sample("plain", slice(0, 8))
        values, expected = (all_values(one.runtime(x)) for one in (quantized, in_float))
        latency, float_latency = latencies(
            [quantized.runtime, in_float.runtime], x[:1].cpu().float()
        )
        return quantized, {
            "target": self._task.target,
            "weight_bits": self._task.weight_bits,
            "activation_bits": self._task.activation_bits,
            "layer_bits": result.layer_bits,
            "layer_errors": {_own_name(k): v for k, v in result.layer_errors.items()},
            "float_operators": result.float_operators,
            "float_tensors": list(map(_own_name, result.float_tensors)),
            "quantized_convolutions": result.convolutions[0],
            "convolutions": result.convolutions[1],
            "logit_error": float((values - expected).norm() / expected.norm().clamp(min=1e-30)),
            "bytes": len(result.file),
            "float_bytes": len(original),
            "latency_ms": latency,
            "float_latency_ms": float_latency,
        }
