"""What is read off a kernel matrix."""

import torch
from torch import Tensor


def trace_of(kernel: Tensor) -> Tensor:
    """The (N, N) kernel from one of any kind, in float64."""
    kernel = kernel.diagonal(0, 2, 3) if kernel.ndim == 4 else kernel
    return kernel.reshape(*kernel.shape[:2], -1).sum(2, dtype=torch.float64)


def centred(kernel: Tensor) -> Tensor:
    """The kernel of the gradients less their mean over the samples."""
    kernel = kernel - kernel.mean(0)
    return kernel - kernel.mean(1, keepdim=True)


def alignment(first: Tensor, second: Tensor) -> float | None:
    """The cosine between two matrices (Cristianini et al. 2001), or None if one is zero."""
    lengths = first.norm() * second.norm()
    return float((first * second).sum() / lengths) if lengths else None
