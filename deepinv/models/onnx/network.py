"""An ONNX file as a PyTorch module, with gradients where onnx2torch can provide them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from deepinv.errors import UserError, error_context, is_out_of_memory, setting
from deepinv.models.image_model import Body
from deepinv.models.onnx import conversion, tail
from deepinv.models.onnx.batching import Layout, put_batch_first
from deepinv.models.onnx.files import read_model
from deepinv.models.onnx.fused import unfused
from deepinv.models.onnx.inside import FileInside
from deepinv.models.onnx.runtime import (
    Feed,
    OnnxModule,
    bare_or_tuple,
    check_takes_images,
    is_channels_last,
    true_inputs,
)
from deepinv.models.trial_images import white_noise
from deepinv.modules.outputs import tensors_of

_FEWEST_LEVELS = 16  # integers that span less were meant as images in [0, 1], or normalised ones


def fits_integers(low: float, high: float, dtype: np.dtype[Any]) -> bool:
    """Whether values from ``low`` to ``high`` survive being rounded to that integer type."""
    limits = np.iinfo(dtype)
    return limits.min - 1 <= low and high <= limits.max + 1 and high - low >= _FEWEST_LEVELS


class NoGradient(UserError, RuntimeError):
    """A ``RuntimeError`` too, as PyTorch's is for an operator without a derivative."""


class _WithoutGradient(torch.autograd.Function):
    """Ties an output to the images, so that a backward pass says why it cannot go on."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, images: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NoGradient(f"this job needs gradients, and the ONNX file has none: {ctx.reason}")


class OnnxNetwork(Body):
    """Takes float NCHW batches of any size, whatever the type, layout and batch of the ``file``.

    It returns the outputs of the file's body, each with its batch first. ``inputs`` has the values
    of the file's other inputs. The first call checks the body's PyTorch twin, ``graph``. If there
    is no true twin, ONNX Runtime runs the body, and ``no_gradient`` says why.
    """

    graph: torch.nn.Module | None

    def __init__(self, path: Path, inputs: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        model = read_model(path.expanduser())
        self.file = model.SerializeToString()
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        check_takes_images(model.graph)
        feed = Feed.of(model.graph, inputs)
        if len(feed.shape) != 3:
            raise UserError(f"its input {feed.name} is not a batch of images, which has 4 axes")
        self.is_nhwc = is_channels_last(feed.shape)
        size = [feed.shape[2], *feed.shape[:2]] if self.is_nhwc else feed.shape
        self.input_size = tuple(size) if all(size) else None
        with error_context("ONNX Runtime cannot load it"):
            self.whole_runtime = OnnxModule(self.file, feed=feed)
        self.layout = Layout(feed.batch, None)

        body = unfused(model)
        parts = tail.cut(body)
        self._is_cut = parts is not None
        self._has_varying_sizes = parts is not None and tail.has_varying_sizes(parts.tail)
        self.likely_kind = "auto" if parts is None else tail.likely_kind(parts)
        self.runtime = self.whole_runtime
        if parts is not None:
            body = tail.with_outputs(parts.body, parts.measured)
            self.runtime = OnnxModule(body.SerializeToString(), feed=feed)

        self._inputs = [value.name for value in true_inputs(body.graph)]
        makers = {node.output[0]: node.op_type for node in body.graph.node}
        self._last_operators = [makers.get(value.name) for value in body.graph.output]
        self._twin_batch = 0
        self._takes_autocast = True
        self._unchecked: onnx.ModelProto | None = body
        self.no_gradient: str | None = None
        try:
            self.graph, self._unchecked = conversion.convert(body)
        except Exception as error:
            self._go_without_gradient(error)

    @property
    def has_tail(self) -> bool:
        return self._is_cut or any(axis != 0 for axis in self.runtime.axes or ())

    def whole(self, images: Tensor) -> Any:
        return self.layout.run(self.whole_runtime, self.as_input(images))

    def _go_without_gradient(self, error: Exception) -> None:
        if is_out_of_memory(error):
            raise error
        self.graph = None
        self.no_gradient = " ".join(str(error).split())

    def as_input(self, images: Tensor) -> Tensor:
        """NCHW ``images`` in the layout of the file."""
        return images.permute(0, 2, 3, 1) if self.is_nhwc else images

    def inside_file(self) -> FileInside:
        return FileInside(self.runtime, self.as_input)

    def _noise(self, like: Tensor) -> Tensor:
        """Three inputs in the range of ``like``, which must suit the type that the file takes."""
        low, high = map(float, like.detach().aminmax())
        x = white_noise(3, like.shape[1:])
        x = (low + x * (high - low)).to(like)
        dtype = self.runtime.feed.dtype
        if dtype.kind not in "iu":
            return x
        if not fits_integers(low, high, dtype):
            keys = ", ".join(map(setting, ("scale", "mean", "std")))
            raise UserError(
                f"it takes {dtype}, but {keys} give values from {low:.1f} to {high:.1f}"
            )
        return x.round()

    def _check(self, model: onnx.ModelProto, x: Tensor) -> None:
        self.layout = Layout.of(self.whole_runtime, x, has_varying_sizes=self._has_varying_sizes)
        put_batch_first(self.runtime, x)
        if self.graph is not None:
            try:
                self._twin_batch = conversion.checked_batch(self.graph, model, self.runtime, x)
                self._takes_autocast = conversion.takes_autocast(self._in_twin, x[:1])
            except Exception as error:
                self._go_without_gradient(error)

    def _in_twin(self, x: Tensor) -> Any:
        assert self.graph is not None
        feed, axes = self.runtime.feed, self.runtime.axes
        return conversion.call(self.graph, self._inputs, feed, x, self._twin_batch, axes)

    def _in_runtime(self, x: Tensor) -> Any:
        outputs = []
        for y, last in zip(tensors_of(self.runtime(x)), self._last_operators, strict=True):
            if y.is_floating_point():
                y = y.to(x.dtype)
            if y.is_floating_point() and x.requires_grad and torch.is_grad_enabled():
                # A job tells probabilities from other values by the last step of their gradient.
                if last == "Sigmoid":
                    y = _WithoutGradient.apply(y.logit(), x, self.no_gradient).sigmoid()
                else:
                    y = _WithoutGradient.apply(y, x, self.no_gradient)
            outputs.append(y)
        return bare_or_tuple(outputs)

    def forward(self, images: Tensor) -> Any:
        x = self.as_input(images)
        if self._unchecked is not None and not x.is_meta:
            self._check(self._unchecked, self._noise(x))
            self._unchecked = None
        if self.graph is None:
            return self._in_runtime(x)
        if self._takes_autocast or x.is_meta:
            return self._in_twin(x)
        with torch.autocast(x.device.type, enabled=False):
            return self._in_twin(x)
