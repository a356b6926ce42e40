"""From the gradient of a layer's output to each sample's gradient of its parameters."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.modules.channels import upcast
from deepinv.modules.conv_patches import ConvGeometry
from deepinv.tangent_kernel.uses import Use

Rule = Callable[[Tensor], Tensor]


def _by_position(use: Use, values: Tensor, count: int) -> Tensor:
    """(samples, positions, values of a bias)."""
    return values.movedim(use.axis, -1).reshape(count, -1, use.width)


def _scaled(use: Use, values: Tensor) -> Tensor:
    return values if use.scale is None else values * use.scale


def bias_rule(use: Use, count: int) -> Rule:
    return lambda gradient: _scaled(use, _by_position(use, gradient, count).sum(1))


def _convolution_rule(use: Use, geometry: ConvGeometry, count: int) -> Rule:
    """The samples stand side by side, as groups of one convolution."""
    x, axes = F.pad(upcast(use.input), geometry.padding), len(geometry.kernel)
    shape = count * use.width, x.shape[1] // geometry.groups, *geometry.kernel
    # Whichever is larger, the images or the weights, keeps its order in memory.
    channels_last = axes == 2 and use.shape[1:].numel() > shape[1] * use.width * 4

    def side_by_side(values: Tensor) -> Tensor:
        values = values.unflatten(0, (count, -1)).transpose(0, 1)
        if channels_last:
            return values.permute(0, 3, 4, 1, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
        return values.flatten(1, 2).contiguous()

    x, zeros = side_by_side(x), [0] * axes
    options = geometry.stride, zeros, geometry.dilation, False, zeros, count * geometry.groups
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def rule(gradient: Tensor) -> Tensor:
        unread = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        arguments = side_by_side(gradient), x, unread, None, *options, [False, True, False]
        return torch.ops.aten.convolution_backward(*arguments)[1].unflatten(0, (count, -1))

    return rule


def weight_rule(use: Use, count: int) -> Rule:
    """It leaves out ``use.scale``."""
    if use.geometry is None:
        return lambda gradient: _by_position(use, gradient * use.input, count).sum(1)
    if use.geometry.kernel:
        return _convolution_rule(use, use.geometry, count)
    x = input_factor(use, count)[:, 0]
    return lambda gradient: _by_position(use, gradient, count).mT @ x


def input_factor(use: Use, count: int) -> Tensor:
    x, geometry = upcast(use.input), use.geometry
    assert geometry is not None
    if geometry.kernel:
        x = geometry.windows(x).unflatten(1, (geometry.groups, -1))
        x = x.movedim(2, 2 + len(geometry.kernel)).unflatten(0, (count, -1)).transpose(1, 2)
    return x.reshape(count, geometry.groups, use.positions(count), -1)


def gradient_factor(use: Use, gradient: Tensor, count: int) -> Tensor:
    assert use.geometry is not None
    rows = _scaled(use, _by_position(use, gradient, count))
    return rows.unflatten(2, (use.geometry.groups, -1)).transpose(1, 2)
