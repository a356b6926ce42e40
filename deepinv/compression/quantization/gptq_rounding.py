"""Second-order rounding (Frantar et al. 2022), on a grid for each output channel."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.execution.allocator import release_freed_memory

_BLOCK = 64


class QParams(NamedTuple):
    """The values ``(code - zero) * scale`` for codes from 0 to ``2**bits - 1``."""

    scale: Tensor
    zero: Tensor
    bits: int

    def nearest(self, x: Tensor) -> Tensor:
        codes = ((x / self.scale).round() + self.zero).clamp(0, 2**self.bits - 1)
        return (codes - self.zero) * self.scale


def choose_qparams(weights: Tensor, energy: Tensor, bits: int, finest: Tensor) -> QParams:
    """For each row, the range that has the least squared error, weighted by its inputs' energy.

    Grids of over 4 bits are symmetric, as integer kernels need. No step is below ``finest``.
    """
    weights, energy, dtype = weights.float(), energy.float(), weights.dtype
    low, high = weights.amin(-1, True).clamp(max=0), weights.amax(-1, True).clamp(min=0)
    if bits > 4:
        middle = torch.full_like(low, 2 ** (bits - 1))
        step, shrinks = torch.maximum(-low, high) / (middle - 1), torch.linspace(1, 0.8, 6)
    else:
        step, shrinks = (high - low) / (2**bits - 1), torch.linspace(1, 0.4, 21)
        middle = (-low / step.clamp(min=1e-30)).round()
    best, least = step, torch.full_like(step, torch.inf)
    for shrink in shrinks.tolist():
        scale = torch.maximum(step * shrink, finest.float())
        misses = (QParams(scale, middle, bits).nearest(weights) - weights).square()
        error = (misses * energy).sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return QParams(best.to(dtype), middle.to(dtype), bits)


def round_weights(matrix: Tensor, gram: Tensor, grid: QParams, count: int) -> Tensor:
    """Round the first ``count`` columns in turn, and let the later ones make up for each error.

    ``matrix`` is (groups, outputs, width). Columns with more energy go first. One that is left
    over, the bias, ends up absorbing the mean error.
    """
    width = matrix.shape[-1]
    energy = gram.diagonal(dim1=1, dim2=2).sum(0)
    order = torch.arange(width, device=matrix.device)
    order[:count] = energy[:count].argsort(descending=True, stable=True)
    # gram = factor @ diagonal @ factor.mT for a unit upper factor, by Cholesky in reverse order.
    factor = torch.linalg.cholesky(gram[:, order.flip(0)[:, None], order.flip(0)])
    release_freed_memory(factor.nbytes // 2 + 2**26)  # the reordered copy of a wide matrix
    factor = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).flip(1, 2)
    columns = matrix[..., order].mT.contiguous()
    errors, grid = columns.clone(), QParams(grid.scale.mT, grid.zero.mT, grid.bits)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        columns[:, start:stop] += factor[:, :start, start:stop].mT @ errors[:, :start]
        for i in range(start, stop):
            column = columns[:, i : i + 1] + factor[:, None, start:i, i] @ errors[:, start:i]
            columns[:, i : i + 1] = grid.nearest(column) if i < count else column
            errors[:, i] -= columns[:, i]
    return columns.mT[..., order.argsort()]
