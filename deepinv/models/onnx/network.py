"""An ONNX file as a PyTorch module, with gradients where onnx2torch can provide them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, is_out_of_memory, setting
from deepinv.models.onnx import conversion
from deepinv.models.onnx.runtime import Feed, OnnxModule, true_inputs
from deepinv.modules.outputs import tensors_of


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


class OnnxNetwork(nn.Module):
    """Takes float NCHW batches of any size, whatever the type, layout and batch of the ``file``.

    ``inputs`` has the values of the file's other inputs. The first call checks the file's PyTorch
    twin, ``graph``. If there is no true twin, ONNX Runtime runs the file, and ``no_gradient`` says
    why.
    """

    graph: nn.Module | None

    def __init__(self, path: Path, inputs: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        model = onnx.load(path.expanduser())
        self.path, self.file = path.expanduser().resolve(), model.SerializeToString()
        self.metadata = {one.key: one.value for one in model.metadata_props}
        feed = Feed.of(model.graph, inputs)
        if len(shape := feed.shape) != 3:
            raise UserError(f"its input {feed.name} is not a batch of images, which has 4 axes")
        with error_context("ONNX Runtime cannot load it"):
            self.runtime = OnnxModule(self.file, feed=feed)
        self.is_nhwc = shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)
        size = [shape[2], *shape[:2]] if self.is_nhwc else shape
        self.input_size = tuple(size) if all(size) else None
        self._inputs, self._batch = [one.name for one in true_inputs(model.graph)], 0
        makers = {node.output[0]: node.op_type for node in model.graph.node}
        self._last_operators = [makers.get(one.name) for one in model.graph.output]
        self.no_gradient: str | None = None
        self.graph, self._unchecked = None, [model]
        try:
            self.graph, self._unchecked[0] = conversion.convert(model)
        except Exception as error:
            self._go_without_gradient(error)

    def _go_without_gradient(self, error: Exception) -> None:
        if is_out_of_memory(error):
            raise error
        self.graph, self.no_gradient = None, " ".join(str(error).split())

    def as_input(self, images: Tensor) -> Tensor:
        """NCHW ``images`` in the layout of the file."""
        return images.permute(0, 2, 3, 1) if self.is_nhwc else images

    def _check(self, like: Tensor) -> None:
        feed, (low, high) = self.runtime.feed, map(float, like.detach().aminmax())
        x = torch.rand(3, *like.shape[1:], generator=torch.Generator().manual_seed(0))
        x = (low + x * (high - low)).to(like)
        if feed.dtype.kind in "iu":
            x, limits = x.round(), np.iinfo(feed.dtype)
            if low < limits.min - 1 or high > limits.max + 1 or high - low < 16:
                keys = ", ".join(map(setting, ("scale", "mean", "std")))
                raise UserError(
                    f"it takes {feed.dtype}, but {keys} give values from {low:.1f} to {high:.1f}"
                )
        try:
            self.runtime(x)
        except Exception:  # many files declare a free batch, and were traced with one image
            self.runtime.feed = replace(feed, batch=feed.batch or 1)
            self.runtime(x)
        try:
            if self.graph is not None:
                self._batch = conversion.checked_batch(
                    self.graph, self._unchecked[0], self.runtime, x
                )
        except Exception as error:
            self._go_without_gradient(error)
        self._unchecked = []

    def forward(self, images: Tensor) -> Any:
        x = self.as_input(images)
        if self._unchecked and not x.is_meta:
            self._check(x)
        if self.graph is not None:
            return conversion.call(self.graph, self._inputs, self.runtime.feed, x, self._batch)
        outputs = tensors_of(self.runtime(x))
        for index, (y, last) in enumerate(zip(outputs, self._last_operators, strict=True)):
            if y.is_floating_point():
                outputs[index] = y = y.to(x.dtype)
            if y.is_floating_point() and x.requires_grad and torch.is_grad_enabled():
                # A job tells probabilities from other values by the last step of their gradient.
                y = _WithoutGradient.apply(
                    y.logit() if last == "Sigmoid" else y, x, self.no_gradient
                )
                outputs[index] = y.sigmoid() if last == "Sigmoid" else y
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
