"""PyTorch's own BatchNorm in train mode, with a forward rule that can be trained through.

For each channel let ``u = (x - mean) * r``, where ``r`` is one over the deviation. The layer's
Jacobian is ``J v = weight * r * (v - mean(v) - u * mean(v * u))``. It is symmetric, so the stock
backward kernel computes the forward rule too.
"""

from typing import Any

import torch
from torch import Tensor

from deepinv.execution.global_modes import needs_primitives
from deepinv.modules import channels


def _pull(
    v: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """``J v``, and each channel's sums of ``v * u`` and of ``v``. Not for differentiating."""
    return torch.ops.aten.native_batch_norm_backward(
        v, x, weight, None, None, mean, r, True, eps, [True, True, True]
    )


def _pull_by_primitives(
    v: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same, differentiable to any order."""
    axes, wide_v, wide_x = channels.other_axes(x), channels.upcast(v), channels.upcast(x)
    centred = wide_x - wide_x.mean(axes, keepdim=True)
    r = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    u = centred * r
    along_u = u * (wide_v * u).mean(axes, keepdim=True)
    product = channels.per_channel(weight, x) * r * (wide_v - wide_v.mean(axes, True) - along_u)
    return product.to(x.dtype), (wide_v * u).sum(axes), wide_v.sum(axes)


class _Slope(torch.autograd.Function):
    """``J tangent``. The gradient for ``x`` includes the parts that go through its moments.

    For a gradient ``h``, let ``a = mean(tangent * u)``, ``b = mean(h * u)`` and
    ``c = cov(h, tangent) - a * b``. That for ``x`` is then
    ``-r * a * J h - weight * r**2 * (b * (tangent - mean(tangent)) + (c - a * b) * u)``.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, tangent: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float
    ) -> Tensor:
        slope, sum_with_u, tangent_sum = _pull(tangent, x, weight, mean, r, eps)
        ctx.save_for_backward(x, tangent, weight)
        ctx.constants = mean, r, eps, sum_with_u, tangent_sum
        return slope

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor | None, ...]:
        x, tangent, weight = ctx.saved_tensors
        mean, r, eps, sum_with_u, tangent_sum = ctx.constants
        if needs_primitives(h, x, tangent):

            def slope(x: Tensor, tangent: Tensor, weight: Tensor) -> Tensor:
                return _pull_by_primitives(tangent, x, weight, eps)[0]

            pull_back = torch.func.vjp(slope, x, tangent, weight)[1]
            return *pull_back(h), None, None, None

        count = channels.values_per_channel(x)
        a, tangent_mean = sum_with_u / count, tangent_sum / count
        for_tangent, b_sum, _ = _pull(h, x, weight, mean, r, eps)
        _, covariance_sum, _ = channels.fused_affine_backward(h, tangent, tangent_mean, None)
        c_sum = torch.addcmul(covariance_sum, a, b_sum, value=-1)
        factor = weight * r.square() / -count
        on_tangent = factor * b_sum
        on_x = factor * r * torch.addcmul(c_sum, a, b_sum, value=-1)
        for_x = channels.fused_affine(x, mean, on_x, -on_tangent * tangent_mean)
        for_x.addcmul_(tangent, channels.per_channel(on_tangent, x))
        for_x.addcmul_(for_tangent, channels.per_channel(r * a, x), value=-1)
        return for_x, for_tangent, r * c_sum, None, None, None


class StockBatchNorm(torch.autograd.Function):
    """``F.batch_norm`` in train mode. Only ``x`` may have a tangent."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running_statistics: tuple[Tensor | None, Tensor | None],
        momentum: float,
        eps: float,
    ) -> Tensor:
        y, mean, r = torch.native_batch_norm(
            x, weight, bias, *running_statistics, True, momentum, eps
        )
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.constants = mean, r, eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None, None
        x, weight = ctx.saved_tensors
        mean, r, eps = ctx.constants
        if needs_primitives(grad, x):
            return *_pull_by_primitives(grad, x, weight, eps), None, None, None
        return *_pull(grad, x, weight, mean, r, eps), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        x, weight = ctx.saved_tensors
        return _Slope.apply(x, tangent, weight, *ctx.constants)
