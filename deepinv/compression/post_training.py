"""Post-training quantization of an ``ImageModel``: its ONNX graph, its views, and the result."""

import copy
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
from torch import Tensor

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.quantization.damage import Measure
from deepinv.compression.quantization.quantizer import Quantizer, checked_target
from deepinv.distributed.collectives import broadcast_object
from deepinv.evaluation.cost import FedFile, file_latencies
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.progress import Progress
from deepinv.execution.rng import RngKey
from deepinv.images.noise import example_images
from deepinv.images.views import random_crops
from deepinv.models.image_model import ImageModel
from deepinv.models.litert import package
from deepinv.models.litert.model import LiteRtFormat, LiteRtModel
from deepinv.models.onnx.fused import check_convolutions
from deepinv.models.onnx.graphs import ModelGraph, OnnxFormat, RuntimeModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.opsets import opset_of
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.outputs.reading import AllOutputs
from deepinv.modules.outputs import all_values, tensors_of
from deepinv.options import QuantizationOptions

SampleImages = Callable[[RngKey, slice], Tensor]

_TINT = 0.3  # how far the colours of a calibration view may shift
_ERROR_VIEWS = 8  # on which the summary's logit_error is measured


def _without_wrapper_prefix(text: str) -> str:
    """``text``, in which layers are named as in the user's network, without our wrappers."""
    return re.sub(r"(?<![\w.])network\.", "", text)


class QuantizedModel(NamedTuple):
    """The file in its runtime, and its entries in the summary."""

    model: RuntimeModel | LiteRtModel
    figures: dict[str, Any]


class PostTrainingQuantization:
    """The quantization of one model, on any images.

    Makes the graph at once, so that a model which cannot be quantized is refused before work.
    ``exclude`` has globs on the names of the network's modules, or of an ONNX file's nodes. With
    ``flip``, half of the calibration views are mirrored.
    """

    def __init__(
        self,
        model: ImageModel,
        options: QuantizationOptions,
        context: Context,
        *,
        opset: int | None = None,
        exclude: Sequence[str] = (),
        flip: bool = True,
    ) -> None:
        self._options = options
        self._context = context
        self._opset = opset
        self._exclude = exclude
        self._flip = flip
        self._example = example_images(model, context)
        self._target = checked_target(
            options.target, options.weight_bits, integer_only=options.integer_only
        )
        if self._target.writes_tflite:
            package.schema()  # so that a missing package is named before the export
            opset = None if isinstance(model.network, OnnxNetwork) else self._target.oldest_opset
        self._source = ModelGraph(
            model, self._example, opset, fixed_size=self._target.needs_fixed_size, with_tail=True
        )
        check_convolutions(self._source.graph)
        if not isinstance(model.network, OnnxNetwork):
            names = [node.name for node in self._source.graph.graph.node]
            node_of_module = {}
            for name in names:
                module_name = _without_wrapper_prefix(name)
                if module_name != name:
                    node_of_module[module_name] = name
            excluded_modules = excluded_names(exclude, list(node_of_module))
            exclude = [node_of_module[module_name] for module_name in excluded_modules]
        self._quantizer = Quantizer(
            self._source.graph,
            weight_bits=options.weight_bits,
            target=options.target,
            integer_only=options.integer_only,
            exclude=exclude,
            feed=self._source.inputs,
        )
        self._format = self._file_format(integer_only=options.integer_only)
        self._by_pruned: dict[ImageModel, PostTrainingQuantization] = {}
        release_freed_memory()

    def _file_format(self, *, integer_only: bool) -> OnnxFormat | LiteRtFormat:
        if self._target.writes_tflite:
            return LiteRtFormat(self._source, self._example, integer_only=integer_only)
        return OnnxFormat(self._source, self._example, exact=self._target.overflows_on_x86)

    @property
    def runtime_name(self) -> str:
        return self._format.runtime_name

    def _quantization_of(self, pruned: ImageModel | None) -> "PostTrainingQuantization":
        """This quantization, or that of a ``pruned`` copy, which is exported only once."""
        if pruned is None:
            return self
        if pruned not in self._by_pruned:
            with self._context.world.sync_errors():
                self._by_pruned[pruned] = PostTrainingQuantization(
                    pruned, self._options, self._context, opset=self._opset, exclude=self._exclude
                )
        return self._by_pruned[pruned]

    def float_body(self, pruned: ImageModel | None = None) -> FedFile:
        """The exported graph of the model or of its ``pruned`` copy, without any tail."""
        source = self._quantization_of(pruned)._source
        return FedFile.of(source.graph.SerializeToString(), source, self._example)

    def seconds(self, attempt: str) -> float:
        """About how long ``fit`` will take."""

        def repeated_example(rng: RngKey, indices: slice) -> Tensor:
            count = indices.stop - indices.start
            return self._example[[0] * count]

        sample = partial(self._views, repeated_example)
        return self._quantizer.seconds(sample, self._context.world, attempt)

    def _views(self, sample_images: SampleImages, stream: str, indices: slice) -> Tensor:
        """Calibration images as the graph takes them, augmented unless ``stream`` is "plain"."""
        rng = self._context.rng.at("calibration", stream)
        images = sample_images(rng, indices)
        if stream != "plain":
            images = random_crops(images, rng, indices, flip=self._flip, tint=_TINT)
        return self._source.feed(images)

    @property
    def has_depthwise_layers(self) -> bool:
        return self._quantizer.has_depthwise_layers

    def _compared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From the graph's outputs, the tensors on which the channel error is measured."""
        return list(self._source.outputs.compared(self._source.assemble(tensors)).values())

    def _loss(self, outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
        return self._source.outputs.loss(self._read(outputs), self._read(reference), 1.0)

    def _read(self, tensors: Sequence[Tensor]) -> AllOutputs:
        return self._source.outputs.read_all(self._source.assemble(tensors))

    def fit(
        self,
        sample_images: SampleImages,
        progress: Progress,
        pruned: ImageModel | None = None,
        attempt: str = "full",
    ) -> QuantizedModel:
        """Calibrate on ``sample_images(rng, indices)``, in [0, 1]. Every rank must call this.

        A ``pruned`` copy of the model is quantized in its place, and compared with the model.
        """
        quantizer, context = self._quantization_of(pruned)._quantizer, self._context
        sample = partial(self._views, sample_images)
        measure = Measure(self._loss, self._compared)
        result = quantizer.fit(sample, measure, context.world, progress, attempt)
        release_freed_memory()
        quantized = self._format.model(result.file)
        opset = None if self._target.writes_tflite else opset_of(onnx.load_from_string(result.file))
        quantized_convolutions, all_convolutions = result.convolutions
        layer_errors = {
            _without_wrapper_prefix(layer): error for layer, error in result.layer_errors.items()
        }
        figures = {
            "target": self._options.target,
            "integer_only": self._options.integer_only,
            "opset": opset,
            "weight_bits": self._options.weight_bits,
            "activation_bits": self._options.activation_bits,
            "layer_bits": result.layer_bits,
            "layer_errors": layer_errors,
            "float_operators": result.float_operators,
            "float_tensors": list(map(_without_wrapper_prefix, result.float_tensors)),
            "quantized_convolutions": quantized_convolutions,
            "convolutions": all_convolutions,
            **self._measurements(quantized, sample("plain", slice(0, _ERROR_VIEWS))),
        }
        return QuantizedModel(quantized, figures)

    def fit_with_float_operators(
        self,
        sample_images: SampleImages,
        progress: Progress,
        pruned: ImageModel | None,
        attempt: str,
    ) -> QuantizedModel:
        """As ``fit``, but to the file that the job would have written without ``integer_only``."""
        ordinary = copy.copy(self)
        source = self._quantization_of(pruned)._source
        ordinary._quantizer = Quantizer(
            source.graph,
            weight_bits=self._options.weight_bits,
            target=self._options.target,
            feed=source.inputs,
        )
        ordinary._format = self._file_format(integer_only=False)
        return ordinary.fit(sample_images, progress, None, attempt)

    def _measurements(self, quantized: RuntimeModel | LiteRtModel, x: Tensor) -> dict[str, Any]:
        """The file's error on the inputs ``x``, and its size and speed beside the float file's.

        Rank 0 measures while the others wait, so that they do not compete with it.
        """
        source, world = self._source, self._context.world
        figures = None
        with world.sync_errors():
            if world.is_main:
                graph = source.graph.SerializeToString()
                in_float = OnnxModule(graph, feed=source.inputs, axes=source.axes)
                values = self._values(quantized.runtime(x))
                expected = self._values(in_float(x))
                error = (values - expected).norm() / expected.norm().clamp(min=1e-30)
                float_file = self._format.float_file()
                files = quantized.file, float_file
                latency, float_latency = file_latencies(files, self._format.example_run)
                figures = {
                    "logit_error": float(error),
                    "bytes": len(quantized.file),
                    "float_bytes": len(float_file),
                    "latency_ms": latency,
                    "float_latency_ms": float_latency,
                }
        return broadcast_object(figures, world.host_group)

    def _values(self, outputs: Any) -> Tensor:
        """All the values in a runtime's ``outputs``, as one tensor."""
        source = self._source
        return all_values(source.outputs.read_all(source.in_original_form(tensors_of(outputs))))
