"""Measure and merge per-channel means and variances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.runtime import channels
from deepinv.runtime.shared import is_transformed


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


class _Measure(torch.autograd.Function):
    """Moments that keep nothing but ``x``: their gradient is ``a[c] * (x - mean[c]) + b[c]``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = _one_pass(x)
        # The CPU kernels sum naively and do not centre, so they lose a spread that is far below
        # the mean. Such channels are measured again around one of their own values.
        ctx.offset = x.is_cpu and bool((mean.square() > 1e3 * var + 1e-8).any())
        if ctx.offset:
            origin = channels.widened(x[0].reshape(x.shape[1], -1)[:, 0])
            mean, var = _one_pass(x - channels.per_channel(origin, x))
            mean = mean + origin
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = max(channels.values_per_channel(x), 1)
        primitive = ctx.offset or torch.is_grad_enabled() or is_transformed(grad_mean, grad_var)
        affine = channels.affine if primitive else channels.fused_affine
        return affine(x, mean, grad_var * (2 / count), grad_mean / count)


def measure(x: Tensor) -> Moments:
    """Differentiable moments of ``x``, shaped (N, C, ...), in at least float32.

    An empty ``x`` gives zeros by the same graph as any other. Ranks whose graphs differ would
    disagree on the collectives of a higher derivative.
    """
    count = channels.values_per_channel(x)
    if not is_transformed(x):
        return Moments(count, *_Measure.apply(x))
    x, axes, scale = channels.widened(x), channels.other_axes(x), 1 / max(count, 1)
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
        torch.tensor([[part.count] for part in parts], dtype=torch.float64, device=device),
        torch.stack([part.mean.to(device) for part in parts]),
        torch.stack([part.var.to(device) for part in parts]),
    )
    return Moments(sum(part.count for part in parts), mean, var)
