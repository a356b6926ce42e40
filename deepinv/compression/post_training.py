"""Post-training quantization of an ``ImageModel``: its ONNX graph, its views, and the result."""

import re
from collections.abc import Sequence
from typing import Any

import onnx
from torch import Tensor

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.image_providers import ImageProvider, PinkNoiseProvider
from deepinv.compression.quantization.planning import Measure
from deepinv.compression.quantization.quantizer import Quantizer
from deepinv.compression.quantization.targets import TARGETS
from deepinv.distributed.collectives import broadcast_object
from deepinv.evaluation.cost import file_latencies
from deepinv.events.job import Job
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.context import Context
from deepinv.images.noise import example_images
from deepinv.images.views import occluded, random_crops
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.fused import check_convolutions
from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.opsets import opset_of
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.outputs.reading import AllOutputs
from deepinv.modules.outputs import all_values, tensors_of
from deepinv.options import QuantizeOptions

_TINT = 0.3  # how far the colours of a calibration view may shift
_ERROR_VIEWS = 8  # on which the summary's logit_error is measured


def _users_name(text: str) -> str:
    """``text``, in which layers are named as in the user's network, without our wrappers."""
    return re.sub(r"(?<![\w.])network\.", "", text)


class PostTrainingQuantization:
    """The quantization of one model, on the images of any provider.

    Makes the graph at once, so that a model which cannot be quantized is refused before work.
    ``exclude`` has globs on the names of the network's modules, or of an ONNX file's nodes.
    """

    def __init__(
        self,
        model: ImageModel,
        task: QuantizeOptions,
        context: Context,
        exclude: Sequence[str] = (),
    ) -> None:
        self._task = task
        self._context = context
        self._exclude = exclude
        self._example = example_images(model, context)
        fixed_size = TARGETS[task.target].needs_fixed_size
        self._source = ModelGraph(
            model, self._example, task.opset, fixed_size=fixed_size, with_tail=True
        )
        check_convolutions(self._source.graph)
        if not isinstance(model.network, OnnxNetwork):
            names = [node.name for node in self._source.graph.graph.node]
            nodes = {_users_name(name): name for name in names if _users_name(name) != name}
            exclude = [nodes[name] for name in excluded_names(exclude, list(nodes))]
        self._quantizer = Quantizer(
            self._source.graph,
            weight_bits=task.weight_bits,
            target=task.target,
            exclude=exclude,
            feed=self._source.inputs,
        )
        release_freed_memory()

    def _compared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(self._source.outputs.compared(self._source.assemble(tensors)).values())

    def _loss(self, outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
        return self._source.outputs.loss(self._read(outputs), self._read(reference), 1.0)

    def _read(self, tensors: Sequence[Tensor]) -> AllOutputs:
        return self._source.outputs.read_all(self._source.assemble(tensors))

    def fit(
        self,
        provider: ImageProvider,
        job: Job,
        pruned: ImageModel | None = None,
        control: str = "",
        attempt: str = "full",
    ) -> tuple[RuntimeModel, dict[str, Any]]:
        """The quantized model, and its figures for the summary. Every rank must call this.

        A ``pruned`` copy of the model is quantized in its place, and compared with the model.
        """
        quantizer = self._quantizer
        if pruned is not None:
            with self._context.world.sync_errors():
                method = PostTrainingQuantization(pruned, self._task, self._context, self._exclude)
                quantizer = method._quantizer

        def sample(name: str, indices: slice) -> Tensor:
            rng = self._context.rng.at("calibration", name)
            images = provider.sample(rng, indices)
            if name != "plain":
                images = random_crops(images, rng, indices, flip=self._task.flip, tint=_TINT)
            if name == "ranges" and isinstance(provider, PinkNoiseProvider):
                images = occluded(images, rng, indices)
            return self._source.feed(images)

        measure = Measure(self._loss, self._compared)
        result = quantizer.fit(sample, measure, self._context.world, job.apart(control), attempt)
        release_freed_memory()
        exact = TARGETS[self._task.target].dense_bits == 8  # such a file is not meant for x86
        quantized = RuntimeModel(result.file, self._source, exact=exact)
        return quantized, {
            "target": self._task.target,
            "opset": opset_of(onnx.load_from_string(result.file)),
            "weight_bits": self._task.weight_bits,
            "activation_bits": self._task.activation_bits,
            "layer_bits": result.layer_bits,
            "layer_errors": {_users_name(k): v for k, v in result.layer_errors.items()},
            "float_operators": result.float_operators,
            "float_tensors": list(map(_users_name, result.float_tensors)),
            "quantized_convolutions": result.convolutions[0],
            "convolutions": result.convolutions[1],
            **self._measurements(quantized, sample("plain", slice(0, _ERROR_VIEWS)), exact=exact),
        }

    def _measurements(self, quantized: RuntimeModel, x: Tensor, *, exact: bool) -> dict[str, Any]:
        """Its error on the inputs ``x``, and its size and speed beside those of the float file.

        Rank 0 measures while the others wait, so that they do not compete with it.
        """
        source, world, figures = self._source, self._context.world, None
        with world.sync_errors():
            if world.is_main:
                graph = source.graph.SerializeToString()
                in_float = OnnxModule(graph, feed=source.inputs, axes=source.axes)
                values, expected = (self._values(run(x)) for run in (quantized.runtime, in_float))
                error = (values - expected).norm() / expected.norm().clamp(min=1e-30)
                float_file = source.float_file()
                files = [(quantized.file, source), (float_file, source)]
                latency, float_latency = file_latencies(files, self._example[:1], exact=exact)
                figures = {
                    "logit_error": float(error),
                    "bytes": len(quantized.file),
                    "float_bytes": len(float_file),
                    "latency_ms": latency,
                    "float_latency_ms": float_latency,
                }
        return broadcast_object(figures, world.host_group)

    def _values(self, outputs: Any) -> Tensor:
        source = self._source
        return all_values(source.outputs.read_all(source.in_original_form(tensors_of(outputs))))
