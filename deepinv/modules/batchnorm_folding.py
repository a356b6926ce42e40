"""Fold BatchNorm into the layer before it, for passes that need no statistics."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.execution.precision import exact_fp32
from deepinv.modules import channels
from deepinv.modules.copies import Model, shadow
from deepinv.modules.outputs import all_values, reader_counts
from deepinv.torch_internals import has_hooks, parameter_table

_PAIRS = {(nn.Conv2d, nn.BatchNorm2d, 4), (nn.Linear, nn.BatchNorm1d, 2)}


def _pairs(model: nn.Module, example: Tensor) -> list[tuple[Any, Any]]:
    """Stock layers that run once, whose output only a BatchNorm reads that also runs once."""
    calls = defaultdict(list)

    def see(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer].append((args[0].grad_fn if args else None, output.grad_fn, output.ndim))

    with ExitStack() as stack, torch.enable_grad():
        for layer in model.modules():
            if any(type(layer) in pair for pair in _PAIRS) and not has_hooks(layer, before=False):
                stack.enter_context(layer.register_forward_hook(see))
        readers = reader_counts(all_values(model(example.detach().requires_grad_())))
    once = {layer: own[0] for layer, own in calls.items() if len(own) == 1}
    makers = {made: layer for layer, (_, made, _) in once.items() if readers[made] == 1}
    return [
        (makers[read], norm)
        for norm, (read, _, ndim) in once.items()
        if (type(makers.get(read)), type(norm), ndim) in _PAIRS
        and norm.running_mean is not None
        and not (norm.training or has_hooks(makers[read]))
    ]


def with_folded_batchnorm(model: Model, example: Tensor) -> Model:
    """A shadow of the frozen ``model``; or ``model``, if the two differ on ``example``."""
    twin: Any = shadow(model, {})
    for layer, norm in _pairs(twin, example):
        constants = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
        new = channels.folded(layer.weight, layer.bias, *channels.scale_and_shift(*constants))
        parameter_table(layer).update(zip(("weight", "bias"), new, strict=True))
        norm.__class__ = nn.Identity
    with torch.no_grad(), exact_fp32():
        folded, original = all_values(twin(example)), all_values(model(example))
    tolerance = torch.finfo(original.dtype).eps ** 0.5
    return twin if (folded - original).norm() <= tolerance * original.norm() else model
