"""Second-order rounding (Frantar et al. 2022), on a grid for each output channel."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.execution.allocator import release_freed_memory

_BLOCK_COLUMNS = 64  # a block takes in the errors of all earlier blocks in one matrix product
_RELEASE_AFTER_BYTES = 2**26  # of growth in memory, beside that for the Cholesky factor


class WeightGrid(NamedTuple):
    """For each output channel, the values ``(code - zero) * scale`` for codes of ``bits`` bits.

    ``scale`` and ``zero`` are (groups, outputs, 1).
    """

    scale: Tensor
    zero: Tensor
    bits: int

    def nearest(self, x: Tensor) -> Tensor:
        lowest = 1 if self.bits == 8 else 0  # some kernels overflow on a weight of -128
        codes = ((x / self.scale).round() + self.zero).clamp(lowest, 2**self.bits - 1)
        return (codes - self.zero) * self.scale


def choose_grid(weights: Tensor, energy: Tensor, bits: int, min_step: Tensor) -> WeightGrid:
    """For each output channel, the grid with the least squared error, weighted by ``energy``.

    ``weights`` is (groups, outputs, width). ``energy`` broadcasts to it, and is each input's sum
    of squares. Grids of over 4 bits are symmetric, as integer kernels need.
    """
    dtype = weights.dtype
    weights, energy = weights.float(), energy.float()
    low = weights.amin(-1, keepdim=True).clamp(max=0)
    high = weights.amax(-1, keepdim=True).clamp(min=0)
    # The full step clips no weight. The coarser the grid, the more it gains from a smaller one.
    if bits > 4:
        zero = torch.full_like(low, 2 ** (bits - 1))
        full_step = torch.maximum(-low, high) / (zero - 1)
        shrink_factors = torch.linspace(1, 0.8, steps=6)
    else:
        full_step = (high - low) / (2**bits - 1)
        zero = (-low / full_step.clamp(min=1e-30)).round()
        shrink_factors = torch.linspace(1, 0.4, steps=21)

    best_step = full_step
    best_error = torch.full_like(full_step, torch.inf)
    for shrink_factor in shrink_factors.tolist():
        step = torch.maximum(full_step * shrink_factor, min_step.float())
        squares = (WeightGrid(step, zero, bits).nearest(weights) - weights).square()
        error = (squares * energy).sum(-1, keepdim=True)
        best_step = torch.where(error < best_error, step, best_step)
        best_error = torch.minimum(error, best_error)
    return WeightGrid(best_step.to(dtype), zero.to(dtype), bits)


def _unit_upper_factor(gram: Tensor, order: Tensor) -> Tensor:
    """The U with ones on its diagonal for which ``gram``, in that ``order``, is U D Uᵀ.

    It is the Cholesky factor for the reverse order, flipped.
    """
    reverse = order.flip(0)
    factor = torch.linalg.cholesky(gram[:, reverse[:, None], reverse])
    release_freed_memory(
        factor.nbytes // 2 + _RELEASE_AFTER_BYTES
    )  # the reordered copy of a wide matrix
    diagonal = factor.diagonal(dim1=1, dim2=2).clone()
    return factor.div_(diagonal[:, None]).flip(1, 2)


def round_weights(matrix: Tensor, gram: Tensor, grid: WeightGrid, count: int) -> Tensor:
    """Round the first ``count`` columns in turn, and let the later ones make up for each error.

    ``matrix`` is (groups, outputs, width), and its inputs' ``gram`` is (groups, width, width).
    Columns with more energy go first. A last column for the bias is not rounded, and absorbs the
    mean error.
    """
    width = matrix.shape[-1]
    energy = gram.diagonal(dim1=1, dim2=2).sum(0)
    order = torch.arange(width, device=matrix.device)
    order[:count] = energy[:count].argsort(descending=True, stable=True)
    factor = _unit_upper_factor(gram, order)

    # Transposed to (groups, width, outputs), so that each column is contiguous.
    columns = matrix[..., order].mT.contiguous()
    grid = WeightGrid(grid.scale.mT, grid.zero.mT, grid.bits)
    errors = columns.clone()  # once a column is done, its original values minus its final ones
    for start in range(0, width, _BLOCK_COLUMNS):
        stop = min(start + _BLOCK_COLUMNS, width)
        columns[:, start:stop] += factor[:, :start, start:stop].mT @ errors[:, :start]
        for i in range(start, stop):
            from_this_block = factor[:, None, start:i, i] @ errors[:, start:i]
            column = columns[:, i : i + 1] + from_this_block
            columns[:, i : i + 1] = grid.nearest(column) if i < count else column
            errors[:, i] -= columns[:, i]
    return columns.mT[..., order.argsort()]
