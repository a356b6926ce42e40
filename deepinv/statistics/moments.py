"""Measure and merge per-channel means and variances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.execution.global_modes import needs_primitives
from deepinv.execution.precision import to_device
from deepinv.modules import channels
from deepinv.torch_internals import in_func_transform


class Moments(NamedTuple):
    """The mean and biased variance of each channel, over ``count`` values per channel."""

    count: int  # type: ignore[assignment]
    mean: Tensor
    var: Tensor


def _one_pass(x: Tensor) -> tuple[Tensor, Tensor]:
    # The kernel answers in the dtype of the running statistics that it is given.
    scratch = x.new_zeros(2, x.shape[1], dtype=channels.accumulation_dtype(x.dtype))
    if not x.numel():
        return scratch[0].clone(), scratch[1].clone()
    return torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)


def plain_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Mean and variance with no graph, and the channels whose spread is far below their mean.

    The CPU kernels sum naively and do not centre, so they lose such a spread. Those channels are
    measured again around one of their own values.
    """
    mean, var = _one_pass(x)
    if not x.is_cpu or not (is_offset := mean.square() > 1e3 * var + 1e-8).any():
        return mean, var, None
    offset = is_offset.nonzero()[:, 0]
    some = x[:, offset]
    origin = channels.upcast(some[0].reshape(len(offset), -1)[:, 0])
    rest, var[offset] = _one_pass(some - channels.per_channel(origin, x))
    mean[offset] = rest + origin
    return mean, var, offset


def pull_back(
    x: Tensor, mean: Tensor, offset: Tensor | None, grad_mean: Tensor, grad_var: Tensor
) -> Tensor:
    """The gradient for ``x`` of any loss on its moments: ``a[c] * (x - mean[c]) + b[c]``."""
    count = max(channels.values_per_channel(x), 1)
    vectors = mean, grad_var * (2 / count), grad_mean / count
    if needs_primitives(x, grad_mean, grad_var):
        return channels.affine(x, *vectors)
    gradient = channels.fused_affine(x, *vectors)
    if offset is not None:
        gradient[:, offset] = channels.affine(x[:, offset], *(one[offset] for one in vectors))
    return gradient


class _Measure(torch.autograd.Function):
    """Moments that keep nothing but ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, var, ctx.offset = plain_moments(x)
        ctx.save_for_backward(x, mean)
        ctx.save_for_forward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        return pull_back(x, mean, ctx.offset, grad_mean, grad_var)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor]:
        x, mean = ctx.saved_tensors
        return _Slopes.apply(x, tangent.to(x.dtype), mean, ctx.offset)


class _Slopes(torch.autograd.Function):
    """The moments' tangents: the tangent's mean, and twice its covariance with ``x``.

    The gradient for ``x`` includes the part that goes through ``mean``.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, tangent: Tensor, mean: Tensor, offset: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        count = max(channels.values_per_channel(x), 1)
        _, products, sums = channels.fused_affine_backward(tangent, x, mean, None)
        slope, ctx.offset = sums / count, offset
        ctx.save_for_backward(x, tangent, mean, slope)
        return slope, products * (2 / count)

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor | None, ...]:
        x, tangent, mean, slope = ctx.saved_tensors
        for_x = pull_back(tangent, slope, None, torch.zeros_like(grad_mean), grad_var)
        return for_x, pull_back(x, mean, ctx.offset, grad_mean, grad_var), None, None


def measure(x: Tensor) -> Moments:
    """Differentiable moments of ``x``, shaped (N, C, ...), in at least float32.

    An empty ``x`` gives zeros by the same graph as any other. Ranks whose graphs differ would
    disagree on the collectives of a higher derivative.
    """
    if in_func_transform():
        return primitive_moments(x)
    return Moments(channels.values_per_channel(x), *_Measure.apply(x))


def primitive_moments(x: Tensor) -> Moments:
    count = channels.values_per_channel(x)
    x, axes, scale = channels.upcast(x), channels.other_axes(x), 1 / max(count, 1)
    mean = x.sum(axes) * scale
    centred = x - channels.per_channel(mean, x)
    return Moments(count, mean, (centred * centred).sum(axes) * scale)


def merge(counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pool parts that are stacked along the first axis, by the law of total variance."""
    if len(counts) == 1:
        return counts[0], means[0], variances[0]
    count = counts.sum(0)
    weights = counts / count.clamp(min=1)
    mean = (weights * means).sum(0)
    return count, mean, (weights * (variances + (means - mean).square())).sum(0)


def pool(parts: Sequence[Moments], device: torch.device) -> Moments:
    """The moments of all parts' values together."""
    if len(parts) == 1:
        return Moments(parts[0].count, parts[0].mean.to(device), parts[0].var.to(device))
    _, mean, var = merge(
        to_device(torch.tensor([[part.count] for part in parts], dtype=torch.float64), device),
        torch.stack([part.mean.to(device) for part in parts]),
        torch.stack([part.var.to(device) for part in parts]),
    )
    return Moments(sum(part.count for part in parts), mean, var)
