"""ONNX Runtime as a PyTorch module, and how a graph's inputs are filled.

This is the one module that imports ONNX Runtime, whose telemetry must be off before it loads.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Level = onnxruntime.GraphOptimizationLevel
# For each output, the axis of its batch. One that has none belongs to a batch of one image.
BatchAxes = Sequence[int | None]

_IMAGE_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 3  # a spectrum has an axis of 2, for its real and imaginary parts


def open_session(
    file: bytes,
    level: Any = Level.ORT_ENABLE_ALL,
    *,
    simulate: bool = False,
    exact: bool = False,
    save_as: Path | None = None,
    without: Sequence[str] = (),
    threads: int | None = None,
    weights: Mapping[str, NDArray[Any]] | None = None,
) -> Any:
    """A session on the CPU, ``without`` the optimisers of those names.

    To ``simulate``, it fuses no quantizers, and hoards no memory. With ``exact``, weights that use
    all 8 bits get slower kernels where an x86 processor would overflow. By default it has as many
    ``threads`` as PyTorch. ``weights`` has the values of initializers that are marked as external.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.enable_cpu_mem_arena = not simulate
    options.optimized_model_filepath = str(save_as or "")
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
        for name, array in (weights or {}).items()
    }
    options.add_external_initializers(list(values), list(values.values()))
    session = onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=list(without)
    )
    session.external_weights = values  # it may read their memory for as long as it lives
    return session


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _text(value: onnx.ValueInfoProto) -> str:
    return onnx.helper.printable_value_info(value).lstrip("%")


def is_channels_last(shape: Sequence[int]) -> bool:
    """Whether an image of that ``shape`` has its channels last."""
    return shape[2] in _IMAGE_CHANNELS and shape[0] not in _IMAGE_CHANNELS


def _takes_images(value: onnx.ValueInfoProto) -> bool:
    shape = _shape(value)[1:]
    if len(shape) != 3:
        return False
    sides = shape[:2] if is_channels_last(shape) else shape[1:]
    return all(side == 0 or side >= _SMALLEST_SIDE for side in sides)


def check_takes_images(graph: onnx.GraphProto) -> None:
    inputs = true_inputs(graph)
    if not any(map(_takes_images, inputs)):
        raise UserError(
            f"it is no image model, since it takes {', '.join(map(_text, inputs))}. A job needs an "
            "input for a batch of images, with 4 axes in the order NCHW or NHWC, and so takes no "
            "model of audio, text or video"
        )


def _filled(declared: onnx.ValueInfoProto, given: Any) -> tuple[NDArray[Any], bool]:
    """The value as its input takes it, and whether it is one row to repeat for each image."""
    shape = _shape(declared)
    with error_context(f"{setting('inputs')} has {given}, which does not fit {_text(declared)}"):
        value = np.array(given, _dtype(declared), ndmin=len(shape))
        if declared.type.tensor_type.HasField("shape"):
            sizes = [size or length for size, length in zip(shape, value.shape, strict=False)]
            value = np.broadcast_to(value, sizes).copy()
    return value, shape[:1] == [0] and len(value) == 1


@dataclass(frozen=True)
class Feed:
    """A graph's input for images, and the values of its ``others``.

    A free axis has size 0 in ``shape``, and ``batch`` is 0 if the graph takes any number of images.
    """

    name: str
    dtype: np.dtype[Any]
    batch: int
    shape: list[int]
    others: Mapping[str, tuple[NDArray[Any], bool]]

    @classmethod
    def of(cls, graph: onnx.GraphProto, values: Mapping[str, Any] | None = None) -> "Feed":
        inputs = {value.name: value for value in true_inputs(graph)}
        values = values or {}
        if unknown := sorted(values.keys() - inputs.keys()):
            raise UserError(
                f"{setting('inputs')} names {', '.join(unknown)}, but the graph's inputs are "
                f"{', '.join(inputs)}"
            )
        unfilled = [value for name, value in inputs.items() if name not in values]
        if not unfilled:
            raise UserError(f"{setting('inputs')} leaves no input for the images")
        images, *missing = sorted(unfilled, key=lambda value: not _takes_images(value))
        if missing:
            texts = map(_text, missing)
            raise UserError(
                f"beside the images in {images.name}, the graph takes {' and '.join(texts)}. Give "
                f"the values for one image by name, in {setting('inputs')}"
            )
        batch, *shape = _shape(images) or [0]
        others = {name: _filled(inputs[name], value) for name, value in values.items()}
        return cls(images.name, _dtype(images), batch, shape, others)

    def other_values(self, count: int) -> dict[str, NDArray[Any]]:
        return {k: x.repeat(count, 0) if is_row else x for k, (x, is_row) in self.others.items()}

    def __call__(self, images: Tensor) -> dict[str, NDArray[Any]]:
        """All the graph's inputs, for a batch of a size that it takes."""
        x = images.detach().float().cpu().contiguous().numpy()
        if self.dtype.kind in "iu":
            x = x.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return {self.name: x.astype(self.dtype, copy=False), **self.other_values(len(x))}


def _is_numeric(output: Any) -> bool:
    """A file may also return strings, lists and dicts."""
    return isinstance(output, np.ndarray) and output.dtype != object


def batch_first(outputs: Sequence[Tensor], axes: BatchAxes | None) -> list[Tensor]:
    """The first ``len(axes)`` outputs, each with its batch on axis 0. ``None`` changes nothing."""
    if axes is None:
        return list(outputs)
    pairs = zip(outputs, axes, strict=False)
    return [y[None] if axis is None else y.movedim(axis, 0) for y, axis in pairs]


def bare_or_tuple(outputs: Sequence[Tensor]) -> Any:
    """A tensor if there is only one, and otherwise a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def in_batches(
    run: Callable[[Tensor], Sequence[Tensor]],
    images: Tensor,
    size: int,
    axes: BatchAxes | None = None,
) -> Any:
    """The outputs of ``run``, which takes exactly ``size`` images, or any number if that is 0."""
    results = []
    for part in images.split(size or len(images)):
        missing = size - len(part) if size else 0
        outputs = batch_first(
            run(torch.cat((part, part[[0] * missing])) if missing else part), axes
        )
        results.append([y[: len(part)] if missing else y for y in outputs])
    columns = zip(*results, strict=True)
    return bare_or_tuple(
        [parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(parts)) for parts in columns]
    )


class OnnxModule(nn.Module):
    """An ONNX model, on the CPU, as a module that takes any number of images.

    With ``axes``, it returns that many outputs, each with its batch first.
    """

    def __init__(
        self,
        file: bytes,
        level: Any = Level.ORT_ENABLE_ALL,
        feed: Feed | None = None,
        *,
        exact: bool = False,
        axes: BatchAxes | None = None,
    ) -> None:
        super().__init__()
        self.file = file
        self.session = open_session(file, level, exact=exact)
        self.feed = feed or Feed.of(onnx.load_from_string(file).graph)
        self.axes = axes

    def __deepcopy__(self, memo: Any) -> "OnnxModule":
        return self  # a session cannot be copied, and has no state

    def run_once(self, batch: Tensor) -> list[Tensor]:
        """The outputs as the file gives them, for a batch of a size that it takes."""
        outputs = self.session.run(None, self.feed(batch))
        return [torch.from_numpy(y).to(batch.device) if _is_numeric(y) else y for y in outputs]

    def forward(self, images: Tensor) -> Any:
        return in_batches(self.run_once, images, self.feed.batch, self.axes)
