"""Measure and normalise in one autograd node, where a BatchNorm layer is a constant affine map.

The layer's gradient and that of its moments then take two passes over memory instead of five.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.execution.global_modes import is_transformed, needs_primitives
from deepinv.modules import channels
from deepinv.statistics.layers import as_written
from deepinv.statistics.moments import Moments, plain_moments, pull_back
from deepinv.torch_internals import (
    BatchNormBase,
    has_hooks,
    has_saved_tensor_hooks,
    in_function_mode,
    is_batched,
    pre_hook_table,
)

# These ask their input for its shape, and hand it to F.batch_norm.
_KNOWN = {
    (BatchNormBase.__module__, BatchNormBase.forward.__qualname__),
    ("timm.layers.norm_act", "BatchNormAct2d.forward"),
}


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
        mean, var, ctx.offset = plain_moments(x)
        constants = layer.running_mean, layer.running_var, layer.weight, layer.bias
        ctx.scale = channels.scale_and_shift(*constants, layer.eps)[0]
        ctx.save_for_backward(x, mean)
        return F.batch_norm(x, *constants, eps=layer.eps), mean, var

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *of_moments: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        gradient = pull_back(x, mean, ctx.offset, *of_moments)
        scale = channels.per_channel(ctx.scale.to(x.dtype), x)
        if needs_primitives(grad) or is_batched(grad):
            return gradient.addcmul(grad, scale), None
        return gradient.addcmul_(grad, scale), None


class Normalised:
    """Stands in for the layer's input, and answers its call of ``F.batch_norm``."""

    def __init__(self, output: Tensor) -> None:
        self.output, self.ndim, self.dim = output, output.ndim, output.dim

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        return args[0].output if func is F.batch_norm else NotImplemented


def fits(module: nn.Module, x: Tensor, hook: object) -> bool:
    """Whether the layer is frozen, and nothing but its known ``forward`` would see the stand-in."""
    forward = as_written(module.forward)
    weights = (getattr(module, name, None) for name in ("weight", "bias"))
    return (
        (forward.__module__, getattr(forward, "__qualname__", None)) in _KNOWN
        and not hasattr(forward, "__wrapped__")
        and type(module).__module__.partition(".")[0] in ("torch", "timm")
        and not module.training
        and module.running_mean is not None
        and type(x) is Tensor
        and x.grad_fn is not None
        and x.dtype != torch.float16  # too narrow for the scale
        and x.numel() > 0
        and torch.is_grad_enabled()
        and not any(one is not None and one.requires_grad for one in weights)
        and not is_transformed(x, module.weight, module.bias)  # type: ignore[arg-type]
        and not (has_saved_tensor_hooks() or in_function_mode())
        and next(reversed(pre_hook_table(module).values())) is hook
        and not has_hooks(module, before=False)
    )


def measure_and_normalise(module: nn.Module, x: Tensor) -> tuple[Normalised, Moments]:
    output, mean, var = _Fused.apply(x, module)
    return Normalised(output), Moments(channels.values_per_channel(x), mean, var)
