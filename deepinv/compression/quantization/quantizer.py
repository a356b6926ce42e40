"""Post-training quantization of a model, on the images of any provider."""

from typing import Any

import torch
from torch import Tensor

from deepinv.compression.image_providers import ImageProvider, views_of
from deepinv.compression.quantization import qdq
from deepinv.core.context import Context
from deepinv.core.rng import RngKey
from deepinv.data.noise import example_images
from deepinv.errors import error_context
from deepinv.evaluation.cost import latencies
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx_export import OnnxModule, export_graph
from deepinv.options import QuantizeOptions
from deepinv.synthesis.augment import RandomDistortion
from deepinv.synthesis.schedule import StepInfo

_RANGE_IMAGES = 256


class Quantizer:
    """Exports ``model`` at once, so that one which ONNX cannot hold is refused before the work."""

    def __init__(self, model: ImageModel, task: QuantizeOptions, context: Context) -> None:
        self._model, self._task, self._context = model, task, context
        with error_context("the model cannot be exported to ONNX"):
            self.graph = export_graph(model, example_images(model, context))

    def _view(self, images: Tensor, rng: RngKey, shard: slice) -> Tensor:
        """Other crops of the same images give the deep layers' fits more to go on."""
        distortion = RandomDistortion(
            0.0, self._task.flip, zoom=0.3, rotation=0, colour=0.2, noise=0
        )
        return distortion(
            images, rng, shard, StepInfo(0, 100, range(100), self._model.input_size[1:])
        )

    def fit(self, provider: ImageProvider) -> tuple[OnnxModule, dict[str, Any]]:
        """The quantized model in ONNX Runtime, and its figures. Every rank must call this."""
        context, rng = self._context, self._context.rng.at("ranges")
        views = views_of(provider, self._view, self._model, context)
        images = (provider.sample(rng, slice(i, i + 8)) for i in range(0, _RANGE_IMAGES, 8))
        result = qdq.quantize(self.graph, self._task.weight_bits, views, images, context.world)
        quantized, sample = OnnxModule(result.file), provider.sample(rng, slice(0, 16))
        with context.world.sync_errors(), torch.no_grad():
            error = qdq.check(result, sample, self._model(sample))
        original = self.graph.SerializeToString()
        latency, float_latency = latencies([quantized, OnnxModule(original)], sample[:1])
        return quantized, {
            "weight_bits": self._task.weight_bits,
            "activation_bits": self._task.activation_bits,
            "layer_bits": result.bits,
            "float_operators": result.in_float,
            "logit_error": error,
            "bytes": len(result.file),
            "float_bytes": len(original),
            "latency_ms": latency,
            "float_latency_ms": float_latency,
        }
