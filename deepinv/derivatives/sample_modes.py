"""Function modes for the calls whose stock gradient is not a sample's derivative."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from deepinv.derivatives.mode import BACKWARD_PASSES

_BATCH_NORMS = (F.batch_norm, torch.batch_norm, F.instance_norm, torch.instance_norm)


class Inspect(TorchFunctionMode):
    """Notes whether a model takes gradients itself, and refuses lookups that have no derivative."""

    takes_gradients = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.takes_gradients |= func in BACKWARD_PASSES
        if func is F.embedding or func is F.embedding_bag:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            if given.get("max_norm") is not None:
                raise ValueError(
                    "an embedding with max_norm overwrites its weights when it runs. Set its "
                    "max_norm to None"
                )
            if given.get("scale_grad_by_freq") and given["weight"].requires_grad:
                raise ValueError(
                    "an embedding with scale_grad_by_freq has a gradient that depends on the "
                    "whole batch. Set that to False"
                )
        return func(*args, **kwargs)


def _contiguous(x: Tensor | None) -> Any:
    """``x.contiguous()`` would leave the strides of axes of size 1 as they are."""
    return None if x is None else x.clone(memory_format=torch.contiguous_format)


class SingleSample(TorchFunctionMode):
    """Keeps BatchNorm's backward kernel on the CPU from misreading the strides of one sample."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _BATCH_NORMS:
            return func(*args, **kwargs)
        output = func(_contiguous(args[0] if args else kwargs.pop("input")), *args[1:], **kwargs)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda gradients: tuple(map(_contiguous, gradients)))
        return output
