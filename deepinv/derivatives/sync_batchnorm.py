"""BatchNorm on the moments of a whole group of ranks, differentiable to any order."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.global_modes import (
    dual_level,
    is_transformed,
    needs_primitives,
    outside_checkpoints,
)
from deepinv.modules import channels
from deepinv.statistics.hooks import recorded_directly
from deepinv.statistics.moments import measure, merge
from deepinv.statistics.normalised_input import report
from deepinv.torch_internals import BatchNormBase, in_func_transform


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


def _group_moments(x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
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
        count, mean, var = _group_moments(input, group or Group())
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


Model = TypeVar("Model", bound=nn.Module)


class SyncBatchNorm(BatchNormBase):
    """BatchNorm over all ranks, on the CPU or GPUs, with forward mode and higher derivatives.

    It takes the arguments of ``nn.SyncBatchNorm`` and inputs of shape (N, C, ...). In train mode
    every rank must call it, and call ``backward``, even with an empty shard. Each pass costs one
    collective, which under a jvp carries the tangent too. It synchronizes ranks, not DataParallel
    replicas, and never communicates in evaluation mode or with ``sync=False``.

    Example:
        >>> SyncBatchNorm(1, affine=False, eps=1e-9)(torch.tensor([[1.0], [5.0]])).flatten()
        tensor([-1.,  1.])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sync: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group, self.sync = process_group, sync

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected input of shape (N, {self.num_features}, ...), not {tuple(input.shape)}"
            )

    @recorded_directly  # a jvp gives layers this class while a recording is open
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return BatchNormBase.forward(self, input)
        self._check_input_dim(input)
        mean, var, batches, momentum = None, None, None, self.momentum
        if self.track_running_stats:
            mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if batches is not None:
            update_buffers(lambda count: count.add_(1), batches)
            momentum = 1 / int(batches) if momentum is None else momentum
        group = Group.of(self.process_group, self.sync)
        options = (self.weight, self.bias, True, momentum or 0.0, self.eps)
        return batch_norm(input, mean, var, *options, group=group, batches=batches)


class _Synchronize(TorchFunctionMode):
    """Sends the ``batch_norm`` calls in a subclass's own ``forward`` over the layer's ranks."""

    def __init__(self, layer: SyncBatchNorm) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        layer, kwargs = self.layer, kwargs or {}
        if func is torch.batch_norm:
            func, args, kwargs = F.batch_norm, functional_arguments(*args, **kwargs), {}
        if func is not F.batch_norm:
            return func(*args, **kwargs)
        group = Group.of(layer.process_group, layer.sync)
        return batch_norm(*args, **kwargs, group=group, batches=layer.num_batches_tracked)


class _Unsynchronized(nn.SyncBatchNorm):
    """Comes before ``nn.SyncBatchNorm`` in a subclass's bases, to bypass its GPU-only kernels."""

    forward = BatchNormBase.forward


@cache
def _synchronized(base: Any) -> type:
    """A ``SyncBatchNorm`` that keeps the behaviour of ``base``, such as timm's BatchNormAct2d."""

    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        with _Synchronize(self) if self.training else nullcontext():
            return base.forward(self, *args, **kwargs)

    members = {
        "forward": recorded_directly(forward),
        "converted_from": base,
        "_check_input_dim": base._check_input_dim,
        "__init__": base.__init__,
        "__module__": __name__,
        "__reduce_ex__": lambda self, _: (_blank, (base,), self.__getstate__()),
    }
    bypass = (_Unsynchronized,) if issubclass(base, nn.SyncBatchNorm) else ()
    return type(f"Sync{base.__name__}", (SyncBatchNorm, base, *bypass), members)


def _blank(base: type) -> Any:
    """Saved models name this function, so it keeps its name and its module."""
    return object.__new__(_synchronized(base))


def synchronize(layer: nn.Module, process_group: "ProcessGroup | None", sync: bool) -> None:
    """Turn one BatchNorm layer into a ``SyncBatchNorm``, in place."""
    if isinstance(layer, LazyModuleMixin):
        raise ValueError(f"run {type(layer).__name__} once before converting it: it is still lazy")
    if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        layer.__class__ = SyncBatchNorm
    elif not isinstance(layer, SyncBatchNorm):
        layer.__class__ = _synchronized(type(layer))  # type: ignore[arg-type]
    vars(layer).update(process_group=process_group, sync=sync)


def convert_sync_batchnorm(
    model: Model, process_group: "ProcessGroup | None" = None, *, sync: bool = True
) -> Model:
    """Make every BatchNorm layer of ``model`` a ``SyncBatchNorm``, in place, and return it.

    The layers stay the same objects, so parameters, hooks, modes and sharing survive, and so
    does the ``forward`` of a subclass. Without ``process_group``, a layer keeps the one it has.

    Example:
        >>> model = convert_sync_batchnorm(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> type(model[1]).__name__
        'SyncBatchNorm'
    """
    for layer in model.modules():
        if isinstance(layer, BatchNormBase):
            synchronize(layer, process_group or getattr(layer, "process_group", None), sync)
    return model
