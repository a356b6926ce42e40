"""Keep saved tensors out of activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    # PyTorch skips its own check for in-place writes under saved-tensor hooks.
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "a tensor needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def in_checkpoint() -> bool:
    """Or under any other hooks for saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # type: ignore


def outside_checkpoints() -> AbstractContextManager[Any]:
    """For operations that a checkpoint would not repeat when it recomputes its segment."""
    if not in_checkpoint():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), x._version), _unpack)
