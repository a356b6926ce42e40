"""BatchNorm on the moments of a whole group of ranks, differentiable to any order."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.global_modes import dual_level, is_transformed, needs_primitives
from deepinv.execution.saved_tensor_hooks import outside_checkpoints
from deepinv.modules import channels
from deepinv.statistics.moments import measure, merge
from deepinv.statistics.normalised_input import report
from deepinv.torch_internals import in_func_transform


class _Normalise(torch.autograd.Function):
    """``(x - mean) * scale + shift``, with the stock kernels for the first derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        ctx.save_for_backward(x, mean, scale)
        ctx.save_for_forward(x, mean, scale)
        ctx.set_materialize_grads(False)
        return channels.fused_affine(x, mean, scale, shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor, ...]:
        x, mean, scale = ctx.saved_tensors
        grad = torch.zeros_like(x) if grad is None else grad  # other ranks wait for this gradient
        if needs_primitives(grad, x, mean, scale):
            wide, axes = channels.upcast(grad), channels.other_axes(x)
            grad_x = (wide * channels.per_channel(scale, x)).to(x.dtype)
            grad_scale = (wide * (x - channels.per_channel(mean, x))).sum(axes)
            grad_shift = wide.sum(axes)
        else:
            grad_x, grad_scale, grad_shift = channels.fused_affine_backward(grad, x, mean, scale)
        return grad_x, -grad_shift * scale, grad_scale, grad_shift

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        x, mean, scale = ctx.saved_tensors
        of_x, of_mean, of_scale, of_shift = tangents
        zeros = torch.zeros_like(mean)
        of_mean, of_shift = (zeros if one is None else one.to(mean) for one in (of_mean, of_shift))
        of_x = torch.zeros_like(x) if of_x is None else of_x.to(x.dtype)
        slope = _Normalise.apply(of_x, of_mean, scale, of_shift)
        if of_scale is None:
            return slope
        return slope.add_(_Normalise.apply(x, mean, of_scale.to(mean), zeros))


class _Untransformed(torch.autograd.Function):
    """Runs an action on plain tensors, below all ``torch.func`` transforms."""

    @staticmethod
    def forward(action: Callable[..., object], *tensors: Tensor) -> Tensor:
        action(*tensors)
        return torch.empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)


def update_buffers(action: Callable[..., object], *tensors: Tensor) -> None:
    """Let ``action`` write to buffers, which ``torch.func`` transforms otherwise forbid."""
    detached = [tensor.detach() for tensor in tensors]
    if in_func_transform():
        _Untransformed.apply(action, *detached)
    else:
        action(*detached)


def group_moments(x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Count, mean and biased variance over all ranks, with tangents, in one collective."""
    count, mean, var = measure(x)
    if count == 1 and group.size == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    size = torch.full((1,), count, dtype=mean.dtype, device=mean.device)
    rows = gather(torch.cat((size, mean, var)), group)
    counts, means, variances = rows.split([1, len(mean), len(var)], dim=1)
    return merge(counts.detach(), means, variances)


def _beside(dual: Tensor, constant: Tensor) -> Tensor:
    """``constant`` with a tangent of zeros, where PyTorch would make up a slow, symbolic one."""
    if in_func_transform() or is_transformed(constant) or not is_transformed(dual):
        return constant
    return forward_ad.make_dual(constant, torch.zeros_like(constant))


def normalise(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    dtype = channels.accumulation_dtype(x.dtype)
    mean, var = mean.to(dtype), var.to(dtype)
    scale = (var + _beside(var, torch.full_like(var, eps))).rsqrt()
    if weight is not None:
        weight = weight.to(dtype)
        scale = _beside(weight, scale) * _beside(scale, weight)
    shift = torch.zeros_like(scale) if bias is None else bias.to(dtype)
    if not in_func_transform():
        return _Normalise.apply(x, mean, scale, shift)
    return channels.affine(x, mean, scale, shift)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    group: Group | None = None,
    batches: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.batch_norm`` over ``group``.

    ``batches`` is the layer's ``num_batches_tracked``, already advanced. It is set back if all
    shards are empty, so that such a step leaves no trace.
    """
    report(input, running_mean)
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("BatchNorm needs running statistics in evaluation mode")
        # Copies, since a later pass in train mode may update the buffers before backward.
        return normalise(input, running_mean.clone(), running_var, weight, bias, eps)

    def track(count: Tensor, mean: Tensor, var: Tensor) -> None:
        rate = (count > 0).to(mean.dtype) * momentum
        unbiased = var * (count / (count - 1).clamp(min=1))
        for buffer, value in ((running_mean, mean), (running_var, unbiased)):
            if buffer is not None:
                # Like the stock kernel, this keeps the version: earlier passes stay valid.
                buffer.data.copy_(torch.lerp(buffer.to(value.dtype), value, rate))
        if batches is not None:
            batches.sub_((count[0] == 0).to(batches.dtype))

    # A checkpoint would recompute a jvp's pass without its tangents.
    with outside_checkpoints() if dual_level.held_here() else nullcontext():
        count, mean, var = group_moments(input, group or Group())
        if running_mean is not None:
            update_buffers(track, count, mean, var)
        return normalise(input, mean, var, weight, bias, eps)


def functional_arguments(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Any, ...]:
    """The arguments of ``torch.batch_norm`` or ``torch.instance_norm``, in functional order."""
    return input, running_mean, running_var, weight, bias, training, momentum, eps
