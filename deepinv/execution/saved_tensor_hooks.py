"""Keep saved tensors out of activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deepinv.torch_internals import has_saved_tensor_hooks, tensor_version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    # PyTorch skips its own check for in-place writes under saved-tensor hooks.
    tensor, version = packed
    if tensor_version(tensor) != version:
        raise RuntimeError(
            "a tensor needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def outside_checkpoints() -> AbstractContextManager[Any]:
    """For operations that a checkpoint would not repeat when it recomputes its segment."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.detach(), tensor_version(x)), _unpack
    )
