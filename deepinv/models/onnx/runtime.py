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


def open_session(
    file: bytes,
    level: Any = Level.ORT_ENABLE_ALL,
    *,
    simulate: bool = False,
    exact: bool = False,
    save_as: Path | None = None,
    without: Sequence[str] = (),
) -> Any:
    """A session on the CPU, ``without`` the optimisers of those names.

    To ``simulate``, it fuses no quantizers, and hoards no memory. With ``exact``, weights that use
    all 8 bits get slower kernels where an x86 processor would overflow.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.enable_cpu_mem_arena = not simulate
    options.optimized_model_filepath = str(save_as or "")
    return onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=list(without)
    )


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs."""
    weights = {one.name for one in graph.initializer}
    return [one for one in graph.input if one.name not in weights]


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _filled(declared: onnx.ValueInfoProto, given: Any) -> tuple[NDArray[Any], bool]:
    """The value as its input takes it, and whether it is one row to repeat for each image."""
    shape, text = _shape(declared), onnx.helper.printable_value_info(declared).lstrip("%")
    with error_context(f"{setting('inputs')} has {given}, which does not fit {text}"):
        value = np.array(given, _dtype(declared), ndmin=len(shape))
        if declared.type.tensor_type.HasField("shape"):
            sizes = [size or own for size, own in zip(shape, value.shape, strict=False)]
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
        inputs, values = {one.name: one for one in true_inputs(graph)}, values or {}
        if unknown := sorted(values.keys() - inputs.keys()):
            raise UserError(
                f"{setting('inputs')} names {', '.join(unknown)}, but the graph's inputs are "
                f"{', '.join(inputs)}"
            )
        unfilled = [one for name, one in inputs.items() if name not in values]
        if not unfilled:
            raise UserError(f"{setting('inputs')} leaves no input for the images")
        images, *missing = sorted(unfilled, key=lambda one: len(_shape(one)) != 4)
        if missing:
            texts = (onnx.helper.printable_value_info(one).lstrip("%") for one in missing)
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


def in_batches(run: Callable[[Tensor], Sequence[Tensor]], images: Tensor, size: int) -> Any:
    """The outputs of ``run``, which takes exactly ``size`` images, or any number if that is 0.

    They are a tensor if there is only one, and otherwise a tuple.
    """
    results = []
    for part in images.split(size or len(images)):
        missing = size and size - len(part)
        outputs = run(torch.cat((part, part[[0] * missing])) if missing else part)
        results.append([one[: len(part)] if missing else one for one in outputs])
    columns = zip(*results, strict=True)
    joined = [
        parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(parts)) for parts in columns
    ]
    return joined[0] if len(joined) == 1 else tuple(joined)


class OnnxModule(nn.Module):
    """An ONNX model, on the CPU, as a module that takes any number of images."""

    def __init__(
        self,
        file: bytes,
        level: Any = Level.ORT_ENABLE_ALL,
        feed: Feed | None = None,
        *,
        exact: bool = False,
    ) -> None:
        super().__init__()
        self.file, self.session = file, open_session(file, level, exact=exact)
        self.feed = feed or Feed.of(onnx.load_from_string(file).graph)

    def __deepcopy__(self, memo: Any) -> "OnnxModule":
        return self  # a session cannot be copied, and has no state

    def forward(self, images: Tensor) -> Any:
        def run(batch: Tensor) -> list[Tensor]:
            outputs = self.session.run(None, self.feed(batch))
            return [torch.from_numpy(one).to(images.device) for one in outputs]

        return in_batches(run, images, self.feed.batch)
