"""A model's output: one tensor, or tensors in any tuple or dict."""

from typing import Any

import torch
from torch import Tensor

from deepinv.modules.channels import upcast
from deepinv.torch_internals import pytree

Output = Any


def tensors_of(output: Output) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def all_values(output: Output) -> Tensor:
    """Every floating-point value, in one vector."""
    return torch.cat([upcast(x).flatten() for x in tensors_of(output) if x.is_floating_point()])
