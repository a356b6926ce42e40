"""Primitive forms from linear algebra, whose stock forward rules cannot be trained through.

Those of determinants and solvers treat a factorisation as a constant in a later backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg
from torch.nn import functional as F


def det(input: Tensor) -> Tensor:
    permutation, _, upper = linalg.lu(input)
    return linalg.det(permutation.detach()) * upper.diagonal(0, -2, -1).prod(-1)


def slogdet(input: Tensor) -> Any:
    logs = linalg.lu(input)[2].diagonal(0, -2, -1).abs().log().sum(-1)
    stock = linalg.slogdet(input.detach())
    return type(stock)((stock.sign, logs))


def logdet(input: Tensor) -> Tensor:
    sign, logs = slogdet(input)
    return logs + sign.log()


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    inverse = linalg.inv(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:  # the stock rule for vectors
        return (inverse @ B.unsqueeze(-1)).squeeze(-1)
    return inverse @ B if left else B @ inverse


def _with_l1(stock: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """``stock``, unless its order, the argument ``name``, is 1: that rule writes in place."""

    def total(
        x: Tensor, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
    ) -> Tensor:
        return x.abs().sum(dim, keepdim, dtype=dtype)

    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (args[0] if args else kwargs.get(name)) != 1:
            return stock(input, *args, **kwargs)
        return total(input, *args[1:], **{k: v for k, v in kwargs.items() if k != name})

    return form


def normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Tensor:
    if p != 1:
        return F.normalize(input, p, dim, eps, out)
    return input / input.abs().sum(dim, keepdim=True).clamp_min(eps)


STOCK: dict[Callable[..., Any], tuple[Callable[..., Any], ...]] = {
    det: (linalg.det, torch.det, Tensor.det),
    slogdet: (linalg.slogdet, torch.slogdet, Tensor.slogdet),
    logdet: (torch.logdet, Tensor.logdet),
    solve: (linalg.solve,),
    normalize: (F.normalize,),
    _with_l1(torch.norm, "p"): (torch.norm, Tensor.norm),
    _with_l1(linalg.vector_norm, "ord"): (linalg.vector_norm,),
}
