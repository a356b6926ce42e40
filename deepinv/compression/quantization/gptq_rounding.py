"""Second-order rounding (Frantar et al. 2022), on a grid for each output channel."""

from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 128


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

    8-bit grids are symmetric, as integer kernels need. No step is below ``finest``.
    """
    low, high = weights.amin(-1, True).clamp(max=0), weights.amax(-1, True).clamp(min=0)
    step = torch.maximum(-low, high) / 127 if bits == 8 else (high - low) / (2**bits - 1)
    middle = (-low / step.clamp(min=1e-30)).round() if bits < 8 else torch.full_like(low, 128)
    best, least = step, torch.full_like(step, torch.inf)
    for shrink in torch.linspace(1, 0.4 if bits < 8 else 0.9, 21).tolist():
        scale = torch.maximum(step * shrink, finest).float().to(step)
        misses = (QParams(scale, middle, bits).nearest(weights) - weights).square()
        error = (misses * energy).sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return QParams(best, middle, bits)


def round_weights(matrix: Tensor, gram: Tensor, grid: QParams, count: int) -> Tensor:
    """Round the first ``count`` columns in turn, and let the later ones make up for each error.

    ``matrix`` is (groups, outputs, width). Columns with more energy go first. One that is left
    over, the bias, ends up absorbing the mean error.
    """
    width = matrix.shape[-1]
    energy = gram.diagonal(dim1=1, dim2=2).sum(0)
    order = torch.arange(width, device=matrix.device)
    order[:count] = energy[:count].argsort(descending=True, stable=True)
    # The upper Cholesky factor of the inverse, from one factorisation in reverse order.
    lower = torch.linalg.cholesky(gram[:, order.flip(0)][:, :, order.flip(0)])
    identity = torch.eye(width, dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.solve_triangular(lower, identity, upper=False).flip(1, 2)
    matrix = matrix[..., order]
    for start in range(0, count, _BLOCK):
        stop = min(start + _BLOCK, count)
        block, errors = matrix[..., start:stop].clone(), []
        for i in range(stop - start):
            column, row = block[..., i : i + 1], factor[:, None, start + i, start + i : stop]
            rounded = grid.nearest(column)
            errors.append((column - rounded) / row[..., :1])
            block[..., i:] -= errors[-1] * row
            column.copy_(rounded)
        matrix[..., start:stop] = block
        matrix[..., stop:] -= torch.cat(errors, -1) @ factor[:, start:stop, stop:]
    return matrix[..., order.argsort()]
