"""The synchronized BatchNorm layer, and the conversion of a model to it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from deepinv.derivatives.batchnorm import batch_norm, functional_arguments, update_buffers
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.statistics.hooks import recorded_directly
from deepinv.torch_internals import BatchNormBase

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
