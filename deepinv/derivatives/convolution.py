"""Forward mode through a convolution whose weights have no tangent.

The stock rule fills in a tangent of zeros for the weights, and convolves with that too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from deepinv.runtime.saving import in_checkpoint
from deepinv.runtime.shared import is_transformed

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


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


def convolve(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """``function(*args)`` with its tangent, or None for a call that needs the stock rule."""
    if len(args) < 3 or in_checkpoint() or is_transformed(*args[1:3]):
        return None
    x, weight, _, *options = args
    tangent, kind = forward_ad.unpack_dual(x).tangent, x.device.type
    # A backward pass inside the jvp needs the saved input's tangent, which a cast or view drops.
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.get_autocast_dtype(kind)
    is_padded = any(isinstance(option, str) for option in (*options, *kwargs.values()))
    is_plain = x.is_floating_point() and x.ndim == weight.ndim and not (is_cast or is_padded)
    if tangent is None or tangent.dtype != x.dtype or not is_plain:
        return None
    with forward_ad._set_fwd_grad_enabled(False):
        value = function(*args, **kwargs)
        slope = function(tangent, weight, None, *options, **kwargs)
    return _Pair.apply(value, x, [slope])
