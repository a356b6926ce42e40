"""Keep DDP's reducer going when a loss does not depend on every parameter.

The reducer waits until backward has visited all parameters. Until then it averages nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepinv.torch_internals import pytree, running_ddp


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.count = len(others)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.count


def tie(x: Tensor, others: Sequence[Tensor]) -> Tensor:
    """``x``, whose backward pass also visits ``others`` without giving them a gradient."""
    return _Tie.apply(x, *others) if others else x


@contextmanager
def watch_outputs(module: nn.Module, ties: list[Tensor]) -> Iterator[None]:
    """Add to ``ties`` a handle on the graph of each output that ``module`` gives under DDP."""
    if not (dist.is_available() and dist.is_initialized()) or running_ddp() is not None:
        yield
        return

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        if running_ddp() is not None:
            outputs = filter(torch.is_tensor, pytree.tree_leaves(output))
            ties.extend(x.flatten()[:0].sum() for x in outputs if x.requires_grad)

    with module.register_forward_hook(keep):
        yield
