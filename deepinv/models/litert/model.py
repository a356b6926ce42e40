"""A ``ModelGraph``'s files in LiteRT: how they are written, and how a job runs them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import error_context
from deepinv.models.image_model import ModelBase
from deepinv.models.litert.conversion import OPSET, Example, convert
from deepinv.models.litert.runtime import FEEDING_ENTRY, Feeding, LiteRtModule
from deepinv.models.onnx.batching import Layout, batch_axes
from deepinv.models.onnx.export import simplify
from deepinv.models.onnx.graphs import ModelGraph
from deepinv.models.onnx.opsets import opset_of
from deepinv.models.onnx.runtime import BatchAxes, Feed, OnnxModule, in_batches
from deepinv.modules.outputs import tensors_of

_TOLERANCE = 1e-3  # as a share of the largest output, as for an export to ONNX


class LiteRtRun(nn.Module):
    """One of deepinv's files, as a module that is fed as the ``OnnxModule`` of its graph is."""

    def __init__(
        self,
        file: bytes,
        feed: Feed,
        *,
        is_channels_last: bool,
        axes: BatchAxes | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        self.module = LiteRtModule(file, threads=threads)
        self.feed = replace(feed, batch=feed.batch or 1)
        self._is_channels_last = is_channels_last
        self._axes = axes

    def inputs_for(self, batch: Tensor) -> dict[str, Any]:
        return self.feed(batch if self._is_channels_last else batch.permute(0, 2, 3, 1))

    def run_once(self, batch: Tensor) -> list[Tensor]:
        outputs = self.module.run(self.inputs_for(batch))
        return [torch.from_numpy(y).to(batch.device) for y in outputs]

    def forward(self, images: Tensor) -> Any:
        return in_batches(self.run_once, images, self.feed.batch, self._axes)


class LiteRtFormat:
    """The ``.tflite`` files that are made from ``source``, for the size of the ``example`` images.

    It writes the float file at once, so that an operator without a translation is refused early.
    """

    runtime_name = "LiteRT"

    def __init__(self, source: ModelGraph, example: Tensor, *, integer_only: bool) -> None:
        self.source = source
        self._integer_only = integer_only
        self._batch = source.feed(example[[0] * (source.inputs.batch or 1)])
        self._example = Example(source.example_inputs(example), source.inputs.name)
        with error_context("the model cannot be written for LiteRT"):
            body = simplify(source.graph, max(opset_of(source.graph), OPSET)).SerializeToString()
            self._float_file = self.written(source.whole(body))
            self._check(body)

    def _check(self, body: bytes) -> None:
        """Refuse a float body that differs in LiteRT. A tail's outputs may jump at any rounding."""
        file = self.written(body) if self.source.has_tail else self._float_file
        outputs = self.opened(file).run_once(self._batch)
        expected_outputs = OnnxModule(body, feed=self.source.inputs).run_once(self._batch)
        for output, expected in zip(outputs, expected_outputs, strict=True):
            finite = expected.float().nan_to_num(nan=0, posinf=0, neginf=0)
            tolerance = _TOLERANCE * (1 + float(finite.abs().max()))
            torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)

    def written(self, graph: bytes) -> bytes:
        feeding: Feeding = "as_original" if self.source.is_of_file else "rgb_0_to_1"
        model, metadata = onnx.load_from_string(graph), {FEEDING_ENTRY: feeding.encode()}
        return convert(model, self._example, metadata, integer_only=self._integer_only)

    def opened(
        self, file: bytes, axes: BatchAxes | None = None, threads: int | None = None
    ) -> LiteRtRun:
        return LiteRtRun(
            file,
            self.source.inputs,
            is_channels_last=self._example.is_channels_last,
            axes=axes,
            threads=threads,
        )

    def layout_of(self, whole: LiteRtRun) -> Layout:
        return Layout(whole.feed.batch, batch_axes(whole, self._batch))

    def float_file(self) -> bytes:
        return self._float_file

    def model(self, body: bytes) -> "LiteRtModel":
        return LiteRtModel(body, self)

    def example_run(self, file: bytes, threads: int) -> Callable[[], Any]:
        """A function that runs a whole ``file`` on the example."""
        runtime = self.opened(file, threads=threads)
        inputs = runtime.inputs_for(self._batch)
        return lambda: runtime.module.run(inputs)


class _WholeFile(nn.Module):
    """A ``file`` with its tail, from RGB images in [0, 1] to the original's outputs."""

    def __init__(self, file: bytes, file_format: LiteRtFormat) -> None:
        super().__init__()
        self.file = file
        self.runtime = file_format.opened(file)
        self._layout = file_format.layout_of(self.runtime)
        self._source = file_format.source

    def forward(self, images: Tensor) -> Any:
        return self._layout.run(self.runtime, self._source.feed(images))


class LiteRtModel(ModelBase):
    """A quantized ``body`` in LiteRT, as a module from RGB images in [0, 1] to its outputs.

    ``file`` is the whole model, with any tail.
    """

    file_name = "model.tflite"

    def __init__(self, body: bytes, file_format: LiteRtFormat) -> None:
        source = file_format.source
        super().__init__(source.outputs)
        body_file = file_format.written(body)
        self.file = file_format.written(source.whole(body)) if source.has_tail else body_file
        self.runtime = file_format.opened(body_file, source.axes)
        self._format = file_format

    def run(self, images: Tensor) -> Any:
        source = self._format.source
        return source.in_original_form(tensors_of(self.runtime(source.feed(images))))

    def for_user(self) -> nn.Module:
        if self._format.source.has_tail:
            return _WholeFile(self.file, self._format)
        return super().for_user()
