"""Cheaper forward rules for the commonest layers. Each gives None for a call that it does not fit.

The stock rules are right, but compute on zeros wherever a tangent or gradient is missing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from deepinv.execution.global_modes import is_transformed
from deepinv.torch_internals import (
    forward_grad_mode,
    has_saved_tensor_hooks,
    in_func_transform,
    is_view,
    is_zero_tensor,
)


class _Pair(torch.autograd.Function):
    """``value`` with a tangent. That of ``make_dual`` is a view, which is slow to write to."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, dual: Tensor, tangent: list[Tensor]) -> Tensor:
        ctx.tangent = tangent
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        return ctx.tangent.pop()


def _convolve(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) < 3 or has_saved_tensor_hooks() or is_transformed(*args[1:3]):
        return None
    x, weight, _, *options = args
    tangent, kind = forward_ad.unpack_dual(x).tangent, x.device.type
    # A backward pass inside the jvp needs the saved input's tangent, which a cast or view drops.
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.get_autocast_dtype(kind)
    is_padded = any(isinstance(option, str) for option in (*options, *kwargs.values()))
    is_plain = x.is_floating_point() and x.ndim == weight.ndim and not (is_cast or is_padded)
    if tangent is None or tangent.dtype != x.dtype or not is_plain:
        return None
    with forward_grad_mode(False):
        value = function(*args, **kwargs)
        slope = function(tangent, weight, None, *options, **kwargs)
    return _Pair.apply(value, x, [slope])


class _MaskInPlace(torch.autograd.Function):
    """Zero ``x`` wherever ``gate``, a constant, is not positive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(gate)
        return torch.ops.aten.threshold_backward.grad_input(x, gate, 0, grad_input=x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None


def _relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    tangent = (
        None
        if in_func_transform() or has_saved_tensor_hooks()
        else forward_ad.unpack_dual(input).tangent
    )
    if tangent is None or tangent.dtype != input.dtype or is_zero_tensor(tangent):
        return None
    if inplace and (is_view(input) or is_view(tangent)):
        return None
    with forward_grad_mode(False):
        value = F.relu(input, inplace)
        if inplace:
            _MaskInPlace.apply(tangent, value.detach())
            return value
        slope = torch.ops.aten.threshold_backward(tangent, value.detach(), 0)
    return _Pair.apply(value, input, [slope])


SHORTCUTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    function: partial(_convolve, function) for function in (F.conv1d, F.conv2d, F.conv3d)
}
SHORTCUTS[F.relu] = _relu
