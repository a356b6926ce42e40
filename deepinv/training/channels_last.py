"""Lay out a model's convolutions in the order that their fastest kernels take."""

import torch
from torch import Tensor, nn

from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.modules.copies import own_buffers, shadow
from deepinv.modules.outputs import all_values
from deepinv.torch_internals import parameter_table


def _reordered(weight: Tensor) -> Tensor:
    return weight.detach().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _can_train(trial: nn.Module, example: Tensor) -> bool:
    """Whether it runs forwards and backwards, in its own mode and in evaluation mode."""
    weights = [weight for weight in trial.parameters() if weight.requires_grad]
    try:
        torch.autograd.grad(all_values(trial(example)).sum(), weights, allow_unused=True)
        trial.eval()
        trial(example)
    except Exception as error:  # a model may raise anything at a layout that it does not expect
        if is_hardware_error(error):
            raise
        return False
    return True


def prefer_channels_last(model: nn.Module, example: Tensor) -> None:
    """In place, unless ``model`` cannot take it, as one that calls ``view`` on a map cannot."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    found = [parameter_table(layer).get("weight") for layer in layers]
    weights = [weight for weight in found if weight is not None]
    replacements = {
        id(weight): nn.Parameter(_reordered(weight), weight.requires_grad) for weight in weights
    }
    if weights and _can_train(own_buffers(shadow(model, replacements)), example):
        for weight in weights:
            weight.data = replacements[id(weight)].data
