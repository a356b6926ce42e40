"""Measure and merge per-channel means and variances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.execution.global_modes import is_transformed, needs_primitives
from deepinv.execution.precision import to_device
from deepinv.modules import channels
from deepinv.torch_internals import in_func_transform

_LARGE_SAMPLE = 2**15  # values in channels-last, which repay a call of the CPU's kernel each
_LONGEST_SUM = 256  # values. Adding so many in float32 is off by about 1e-7, and 25,000 by 1e-5


class Moments(NamedTuple):
    """The mean and biased variance of each channel, over ``count`` values per channel.

    Per-sample moments have a row for each sample. The sum ``a + b`` has the moments of the values
    of both together.

    Example:
        >>> a, b = (Moments(2, torch.tensor([mean]), torch.ones(1)) for mean in (0.0, 4.0))
        >>> a + b
        Moments(count=4, mean=tensor([2.]), var=tensor([5.]))
    """

    count: int  # type: ignore[assignment]
    mean: Tensor
    var: Tensor

    def __add__(self, other: Any) -> "Moments":  # type: ignore[override]
        if not isinstance(other, Moments):
            return NotImplemented
        if self.mean.shape != other.mean.shape or not self.count + other.count:
            raise ValueError(
                f"cannot merge moments of shapes {tuple(self.mean.shape)} and "
                f"{tuple(other.mean.shape)}, and of counts {self.count} and {other.count}"
            )
        count, mean, var = pool([self, other], self.mean.device)
        dtype = torch.promote_types(self.mean.dtype, other.mean.dtype)
        return Moments(count, mean.to(dtype), var.to(dtype))

    def __radd__(self, other: Any) -> "Moments":
        return self if other == 0 else NotImplemented  # as in sum()


def _one_pass(x: Tensor) -> tuple[Tensor, Tensor]:
    # The kernel answers in the dtype of the running statistics that it is given.
    scratch = x.new_zeros(2, x.shape[1], dtype=channels.accumulation_dtype(x.dtype))
    if not x.numel():
        return scratch[0].clone(), scratch[1].clone()
    return torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)


def _has_long_sums(x: Tensor) -> bool:
    """Whether the CPU's kernel would add many values one by one in float32."""
    if not x.is_cpu or x.dtype == torch.float64:
        return False
    return x.numel() > _LONGEST_SUM * x.shape[1] and x.movedim(1, -1).is_contiguous()


def _in_short_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """As ``_one_pass``, for channels-last. Parts of each channel count as channels, and merge."""
    count = channels.values_per_channel(x)
    length = next(n for n in range(_LONGEST_SUM, 0, -1) if count % n == 0)
    parts = _one_pass(x.movedim(1, -1).reshape(length, -1))
    means, variances = (part.view(-1, x.shape[1]).double() for part in parts)
    mean = means.mean(0)
    var = (variances + (means - mean).square()).mean(0)
    return mean.to(parts[0].dtype), var.to(parts[0].dtype)


def _is_offset(mean: Tensor, var: Tensor) -> Tensor:
    return mean.square() > 1e3 * var + 1e-8


def values_in(x: Tensor, per_sample: bool) -> int:
    """The ``count`` of its moments."""
    return x.shape[2:].numel() if per_sample else channels.values_per_channel(x)


def _sample_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """As ``plain_moments``, for each sample. Any ``offset`` stands for all channels."""
    every_channel, axes = torch.empty(0), list(range(2, x.ndim))
    if not axes or not x.numel():
        return *primitive_moments(x, True)[1:], every_channel
    if not x.is_cpu:
        var, mean = torch.var_mean(channels.upcast(x), axes, correction=0)
        return mean, var, None if x.itemsize < 4 else every_channel
    if x.stride(1) == 1 and x.shape[1:].numel() >= _LARGE_SAMPLE:
        mean, var = map(torch.stack, zip(*map(_one_pass, x.split(1)), strict=True))
        if not _is_offset(mean, var).any():
            return mean, var, None
    x = channels.upcast(x)
    mean = x.mean(axes)
    return mean, (x - channels.per_channel(mean, x)).square_().mean(axes), every_channel


def plain_moments(x: Tensor, per_sample: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
    """Mean and variance with no graph, and the channels whose spread is far below their mean.

    The CPU kernels sum naively and do not centre, so they lose such a spread. Those channels are
    measured again around one of their own values. Long sums also lose digits, so they are made in
    parts. Only a loss in half precision, whose own rounding is larger, keeps the faster way.
    """
    if per_sample:
        return _sample_moments(x)
    is_half_loss = x.requires_grad and x.itemsize < 4
    is_summed_in_parts = _has_long_sums(x) and not is_half_loss
    mean, var = _in_short_sums(x) if is_summed_in_parts else _one_pass(x)
    if not x.is_cpu or not (is_offset := _is_offset(mean, var)).any():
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
    per_sample = mean.ndim == 2
    count = max(values_in(x, per_sample), 1)
    vectors = mean, grad_var * (2 / count), grad_mean / count
    if needs_primitives(x, grad_mean, grad_var) or (per_sample and offset is not None):
        return channels.affine(x, *vectors)
    if per_sample:
        centre, scale, shift = (channels.per_channel(one, x) for one in vectors)
        shift = torch.addcmul(shift, centre, scale, value=-1)
        return torch.addcmul(shift, x, scale).to(x.dtype)
    gradient = channels.fused_affine(x, *vectors)
    if offset is not None:
        gradient[:, offset] = channels.affine(x[:, offset], *(one[offset] for one in vectors))
    return gradient


class _Measure(torch.autograd.Function):
    """Moments that keep nothing but ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, per_sample: bool) -> tuple[Tensor, Tensor]:
        mean, var, ctx.offset = plain_moments(x, per_sample)
        ctx.save_for_backward(x, mean)
        ctx.save_for_forward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        return pull_back(x, mean, ctx.offset, grad_mean, grad_var), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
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


def measure(x: Tensor, per_sample: bool = False) -> Moments:
    """Differentiable moments of ``x``, shaped (N, C, ...), in at least float32.

    An empty ``x`` gives zeros by the same graph as any other. Ranks whose graphs differ would
    disagree on the collectives of a higher derivative.
    """
    if in_func_transform() or (per_sample and is_transformed(x)):
        return primitive_moments(x, per_sample)
    return Moments(values_in(x, per_sample), *_Measure.apply(x, per_sample))


def primitive_moments(x: Tensor, per_sample: bool = False) -> Moments:
    count, x = values_in(x, per_sample), channels.upcast(x if x.ndim > 2 else x.unsqueeze(2))
    axes, scale = channels.other_axes(x)[per_sample:], 1 / max(count, 1)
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


def whole_batch(moments: Moments) -> Moments:
    """``moments``, with the rows of per-sample ones pooled."""
    count, mean, var = moments
    if mean.ndim == 1:
        return moments
    weights = mean.new_ones(len(mean), 1, dtype=torch.float64)
    return Moments(count * len(mean), *merge(weights, mean, var)[1:])


def pool(parts: Sequence[Moments], device: torch.device) -> Moments:
    """The moments of all parts' values together."""
    if len(parts) == 1:
        return Moments(parts[0].count, parts[0].mean.to(device), parts[0].var.to(device))
    counts = to_device(torch.tensor([part.count for part in parts], dtype=torch.float64), device)
    _, mean, var = merge(
        counts.view(-1, *[1] * parts[0].mean.ndim),
        torch.stack([part.mean.to(device) for part in parts]),
        torch.stack([part.var.to(device) for part in parts]),
    )
    return Moments(sum(part.count for part in parts), mean, var)
