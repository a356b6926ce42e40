"""Give recurrent layers a backward pass in evaluation mode, which cuDNN's kernels lack."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from deepinv.execution.global_modes import SharedMode


@contextmanager
def _disabling_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


_no_cudnn = SharedMode(_disabling_cudnn)


def _differentiable_forward(layer: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    needs_backward = torch.is_grad_enabled() and not layer.training
    if needs_backward and next(layer.parameters()).is_cuda:
        with _no_cudnn.hold():
            return forward(layer, *args, **kwargs)
    return forward(layer, *args, **kwargs)


def allow_backward_in_eval(model: nn.Module) -> None:
    """Change each LSTM, GRU and RNN in ``model``, which must not be the user's own module.

    On a GPU, such a layer then uses PyTorch's kernels whenever it records a graph in evaluation
    mode. Training mode would satisfy cuDNN too, but would switch on dropout. The layer's class,
    weights and hooks stay as they are, and its copies inherit the change.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase) and "forward" not in vars(layer):
            vars(layer)["forward"] = partial(_differentiable_forward, layer)
