"""Convolutions whose weights never change, so that what depends on them is prepared once."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.execution.global_modes import is_transformed
from deepinv.execution.precision import Precision
from deepinv.torch_internals import conv_forward, has_hooks


def _phases(weight: Tensor, stride: int) -> Tensor:
    """The kernels that give the input gradient, one for each position within a stride.

    ``weight`` is ``(out, in, height, width)``, and they are ``(in * stride², out, *taps)``.
    """
    taps = [math.ceil(side / stride) for side in weight.shape[2:]]
    rows, columns = (t * stride - side for t, side in zip(taps, weight.shape[2:], strict=True))
    padded = F.pad(weight, (0, columns, 0, rows))
    split = padded.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).flip(2, 4)
    kernels = split.permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
    return kernels.contiguous(memory_format=torch.channels_last)


class _Stem(torch.autograd.Function):
    """A network's first convolution, with a faster input gradient on the CPU.

    The stock backward kernel fills its vectors with input channels, and an image has three. A
    forward convolution and a pixel shuffle give the same gradient with stride² times as many.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        ctx.weight, ctx.size, ctx.layer = weight, x.shape[2:], layer
        return F.conv2d(x, weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        stride, (top, left), (height, width) = ctx.layer.stride[0], ctx.layer.padding, ctx.size
        kernels = _phases(ctx.weight.to(grad.dtype), stride)
        padding = [side - 1 for side in kernels.shape[2:]]
        full = F.pixel_shuffle(F.conv2d(grad, kernels, padding=padding), stride)
        bottom, right = top + height - full.shape[2], left + width - full.shape[3]
        return F.pad(full, (-left, right, -top, bottom)), None, None


class PreparedConv2d(nn.Conv2d):
    """A frozen convolution with a cached half-precision weight and a faster stem gradient."""

    half_weight: Tensor | None
    is_stem: bool

    def forward(self, input: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if not torch.compiler.is_compiling() and is_transformed(input, weight):
            return super().forward(input)
        half, kind = self.half_weight, input.device.type
        if half is not None and torch.is_autocast_enabled(kind):
            weight = half if half.dtype == torch.get_autocast_dtype(kind) else weight
        if self.is_stem and input.ndim == 4:
            return _Stem.apply(input, weight, self)
        return conv_forward(self, input, weight)


def prepare_convolutions(copy: nn.Module, precision: Precision) -> None:
    """Change the stock layers of a frozen copy. Hooks may set weights, so those have none."""
    for layer in copy.modules():
        if type(layer) is nn.Conv2d and "forward" not in vars(layer) and not has_hooks(layer):
            is_stem = (
                layer.weight.is_cpu
                and layer.in_channels <= 4
                and not isinstance(layer.padding, str)
                and layer.stride[0] == layer.stride[1] > 1
                and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            )
            half = None if precision.half is None else layer.weight.to(precision.half)
            layer.__class__ = PreparedConv2d
            vars(layer).update(half_weight=half, is_stem=is_stem)
