"""Per-channel arithmetic on tensors of shape (N, C, ...)."""

from typing import Any

import torch
from torch import Tensor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def upcast(x: Tensor) -> Tensor:
    """``x`` in at least float32."""
    return x.to(accumulation_dtype(x.dtype))


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector of length C, or one for each sample, shaped to broadcast against ``x``."""
    return vector.view(*vector.shape, *[1] * (x.ndim - 2))


def affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """``(x - centre) * scale + shift`` from primitive operations, in the dtype of ``x``."""
    centred = upcast(x) - per_channel(centre, x)
    return torch.addcmul(per_channel(shift, x), centred, per_channel(scale, x)).to(x.dtype)


def fused_affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """``affine`` in one pass over memory. Not for differentiating."""
    if not x.numel():
        return torch.empty_like(x)
    ones = torch.ones_like(centre)
    return torch.native_batch_norm(x, scale, shift, centre, ones, False, 0.0, 0.0)[0]


def fused_affine_backward(
    grad: Tensor, x: Tensor, centre: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients for ``x`` (if there is a ``scale``), scale and shift. Not for differentiating."""
    if not x.numel():
        return torch.empty_like(x), torch.zeros_like(centre), torch.zeros_like(centre)
    if len(x) == 1 and x.is_cpu:  # the kernel misreads some strides of axes of size 1
        grad, x = (one.clone(memory_format=torch.contiguous_format) for one in (grad, x))
    ones, wanted = torch.ones_like(centre), [scale is not None, True, True]
    return torch.ops.aten.native_batch_norm_backward(
        grad, x, ones if scale is None else scale, centre, ones, centre, ones, False, 0.0, wanted
    )


def scale_and_shift(
    mean: Any, var: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """BatchNorm in evaluation mode, as ``x * scale + shift``."""
    scale = (upcast(var) + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def folded(
    weight: Tensor, bias: Tensor | None, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer whose output is then scaled and shifted."""
    scaled = weight * scale.view(-1, *[1] * (weight.ndim - 1))
    shifted = shift if bias is None else shift + bias * scale
    return scaled.to(weight.dtype), shifted.to(weight.dtype)
