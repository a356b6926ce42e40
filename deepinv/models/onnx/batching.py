"""Find how an ONNX file takes a batch, and where the batch lies in each of its outputs."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deepinv.errors import is_out_of_memory
from deepinv.models.onnx.runtime import BatchAxes, Feed, OnnxModule, bare_or_tuple, in_batches
from deepinv.modules.outputs import tensors_of

_TOLERANCE = 1e-4  # of an output's largest value: what an image's place in a batch may change


class Runtime(Protocol):
    """A file in a runtime, which takes batches as its ``feed`` says."""

    feed: Feed

    def run_once(self, batch: Tensor) -> list[Tensor]: ...


def _batch_axis(y: Tensor, y_of_rolled: Tensor, count: int) -> int | None:
    """The first axis along which an output rolls when its ``count`` images do."""
    if y.shape != y_of_rolled.shape:
        return None
    y, y_of_rolled = (output.double().nan_to_num(0, 0, 0) for output in (y, y_of_rolled))
    limit = _TOLERANCE * float(y.abs().max()) if y.numel() else 0.0
    for axis, size in enumerate(y.shape):
        if size == count and torch.allclose(y.roll(1, axis), y_of_rolled, rtol=0, atol=limit):
            return axis
    return None


def batch_axes(runtime: Runtime, images: Tensor) -> list[int | None]:
    """For each output of the file, its batch's axis, if it has one. ``images`` must differ."""
    count = runtime.feed.batch or len(images)
    batch = images[torch.arange(count) % len(images)]
    outputs = runtime.run_once(batch)
    if count == 1:
        return [list(y.shape).index(1) if 1 in y.shape else None for y in outputs]
    pairs = zip(outputs, runtime.run_once(batch.roll(1, 0)), strict=True)
    axes = [_batch_axis(y, y_of_rolled, count) for y, y_of_rolled in pairs]
    if runtime.feed.batch:  # no smaller batch is left to try
        return [axis or 0 for axis in axes]
    return axes


def settle_batch(runtime: OnnxModule, images: Tensor) -> None:
    """Many files declare a free batch, and were traced with one image. They then get one."""
    if runtime.feed.batch:
        return
    try:
        runtime.run_once(images)
    except Exception as error:  # any other fault comes again in the next run
        if is_out_of_memory(error):
            raise
        runtime.feed = replace(runtime.feed, batch=1)


def put_batch_first(runtime: OnnxModule, images: Tensor) -> None:
    """Make ``runtime`` return a row for each image in every output."""
    settle_batch(runtime, images)
    axes = batch_axes(runtime, images)
    if None in axes and not runtime.feed.batch:  # only the outputs for one image can be told apart
        runtime.feed = replace(runtime.feed, batch=1)
        axes = batch_axes(runtime, images)
    runtime.axes = axes


class Layout(NamedTuple):
    """How a whole file's outputs are put together for more images than it takes at once."""

    batch: int  # 0 if it takes any number
    axes: BatchAxes | None  # None if their sizes vary, so that they cannot be joined

    @classmethod
    def of(cls, runtime: OnnxModule, images: Tensor, *, has_varying_sizes: bool) -> "Layout":
        settle_batch(runtime, images)
        if has_varying_sizes or not runtime.feed.batch:
            return cls(runtime.feed.batch, None)
        return cls(runtime.feed.batch, batch_axes(runtime, images))

    def run(self, runtime: Runtime, images: Tensor) -> Any:
        """What the file returns for ``images``, or a list of that for each of its batches."""
        if self.batch in (0, len(images)):
            return bare_or_tuple(runtime.run_once(images))
        if self.axes is None:
            return [bare_or_tuple(runtime.run_once(part)) for part in images.split(self.batch)]
        outputs = tensors_of(in_batches(runtime.run_once, images, self.batch, self.axes))
        pairs = zip(outputs, self.axes, strict=True)
        return bare_or_tuple([y.movedim(0, axis or 0) for y, axis in pairs])
