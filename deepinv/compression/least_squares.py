"""Least squares for one convolution or linear layer, which pruning and quantization share.

A *patch* is the part of the input that gives the output at one position, and its *width* is the
number of its values. A *row* of the problem is a patch with that output. A *view* is an augmented
image.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint
from deepinv.execution.precision import to_device
from deepinv.modules.conv_patches import ConvGeometry

WIDEST = 10_000  # values in a patch. The Gram matrix of a wider one would take over 0.8 GB
_ROWS_PER_WEIGHT = 8  # a fit then follows about an eighth of the noise in its rows
_MIN_ROWS = 8192  # a narrow layer is cheap to fit, so it gets more than that rule gives
_BLOCK = 512  # columns of a Gram matrix that are computed at once
_JITTER = 1e-4  # the share by which a diagonal grows, so that Cholesky's method succeeds
_TIMED_WIDTH = 512  # of the matrices whose product stands for all in an estimate


@dataclass(frozen=True)
class Views:
    """Batches of augmented images, shared among the ranks.

    ``make`` gives the images for a slice of an endless series. The ranks take its batches in turn.
    """

    make: Callable[[slice], Tensor]
    batch_size: int
    group: Group

    def starts(self, count: int) -> range:
        """The first index of each of this rank's batches, when the ranks share ``count`` images.

        The last batch is a whole one too, so it may reach beyond ``count``.
        """
        return range(self.group.rank * self.batch_size, count, self.group.size * self.batch_size)

    def at(self, start: int) -> Tensor:
        """The batch that begins at ``start``."""
        return self.make(slice(start, start + self.batch_size))

    def __call__(self, count: int) -> Iterator[Tensor]:
        """This rank's batches, when the ranks share ``count`` images."""
        return map(self.at, self.starts(count))


def rows_needed(width: int) -> int:
    """The number of rows for a good fit, if a patch has ``width`` values."""
    return max(_ROWS_PER_WEIGHT * width, _MIN_ROWS)


@cache
def multiplication_seconds(device: torch.device) -> float:
    """The time for each multiplication in a product of float64 matrices."""
    matrix = torch.ones(_TIMED_WIDTH, _TIMED_WIDTH, dtype=torch.float64, device=device)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        (matrix @ matrix).sum().item()  # which waits for a GPU
        seconds.append(time.perf_counter() - began)
    return min(seconds) / _TIMED_WIDTH**3


def fit_seconds(width: int, outputs: int, rows: int, device: torch.device) -> float:
    """About how long a ``Regression`` of one group takes to sum its ``rows``, and to solve."""
    summing = rows * width * (width / 2 + outputs)
    solving = width**2 * (width + 2 * outputs)
    return (summing + solving) * multiplication_seconds(device)


def sample_rows(
    geometry: ConvGeometry, x: Tensor, y: Tensor, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Up to ``count`` patches of the input ``x``, and the same rows of the output ``y``.

    Both are shaped (groups, rows, values). A random sample bounds the cost of a large feature map.
    """
    if geometry.kernel:
        # As (images, *positions, channels, *kernel) and (images, *positions, channels).
        patches = geometry.windows(x).movedim(1, x.ndim - 1)
        rows = y.movedim(1, -1)
    else:
        patches = x.reshape(-1, x.shape[-1])
        rows = y.reshape(-1, y.shape[-1])

    grid = rows.shape[:-1]
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(grid.numel(), generator=generator)[:count].sort().values
    if len(chosen) < grid.numel():
        coordinates = np.unravel_index(chosen.numpy(), grid)
        index = tuple(to_device(torch.tensor(along_axis), x.device) for along_axis in coordinates)
        patches = patches[index]
        rows = rows[index]

    patches = patches.reshape(len(chosen), geometry.groups, -1)
    rows = rows.reshape(len(chosen), geometry.groups, -1)
    return patches.transpose(0, 1), rows.transpose(0, 1)


def gram_hint(layer: str, width: int) -> AbstractContextManager[None]:
    """Name a layer's Gram matrix if memory runs out in this block. No setting makes it smaller."""
    return oom_hint(None, f"the Gram matrix of {layer} ({width:,} x {width:,})")


class Regression:
    """A ridge regression for one layer: its normal equations, summed over batches and ranks.

    ``matrix`` holds the layer's present weights, as ``ConvGeometry.matrix`` gives them. The fit
    finds a change to them. ``rows`` counts the rows that were added, and ``gram`` is the Gram
    matrix of their patches. An input's *energy* is its entry on that matrix's diagonal.
    """

    def __init__(self, matrix: Tensor, with_bias: bool) -> None:
        groups, outputs, width = matrix.shape
        self.matrix = matrix.detach().double()
        self.with_bias = with_bias
        self.rows = self.matrix.new_zeros(())
        with gram_hint("a layer", width):
            self.gram = self.matrix.new_zeros(groups, width, width)
        self._cross = self.matrix.new_zeros(groups, width, outputs)  # patches.T @ errors

    def add(self, patches: Tensor, errors: Tensor | None = None) -> None:
        """Add rows. ``errors`` is what the layer should give for them, less what it gives.

        ``patches`` is (groups, rows, width), and ``errors`` is (groups, rows, outputs).
        """
        self.rows += patches.shape[1]
        # The Gram matrix is symmetric, so only its upper blocks are summed.
        for start in range(0, patches.shape[-1], _BLOCK):
            stop = start + _BLOCK
            self.gram[:, start:stop, start:] += patches[..., start:stop].mT @ patches[..., start:]
        if errors is not None:
            self._cross += patches.mT @ errors

    def finish(self, group: Group, damping: float, scarce_damping: float = 0.0) -> None:
        """Sum the equations of all ranks, and add the ridge penalty. Every rank must call this.

        The penalty on the change of each weight is ``damping`` times the mean energy. The images
        may leave a channel quiet that real ones do not. So that mean is over all groups: within its
        own, a depthwise channel would be alone. A bias has next to no penalty.

        A fit on few rows follows their noise. So the damping grows by ``scarce_damping`` times the
        number of weights for each row.
        """
        for total in (self.rows, self.gram, self._cross):
            all_reduce_sum(total, group)
        for stop in range(_BLOCK, self.gram.shape[-1], _BLOCK):  # mirror the upper blocks
            start = stop - _BLOCK
            self.gram[:, stop:, start:stop] = self.gram[:, start:stop, stop:].mT

        energies = self._energies(self.gram)
        damping += scarce_damping * energies.shape[1] / max(float(self.rows), 1)
        energies += damping * energies.mean() + 1e-12
        self.gram.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER)

    def solution(self, damping: float = 0.0, outputs: slice = slice(None)) -> Tensor:
        """The fitted matrix for these ``outputs`` of each group, as (groups, outputs, width).

        ``damping`` times the mean energy is added to the penalty that ``finish`` gave.
        """
        gram = self.gram
        if damping:
            gram = gram.clone()
            energies = self._energies(gram)
            energies += damping * energies.mean()
        factor = torch.linalg.cholesky(gram)
        # Two triangular solves, since cholesky_solve would copy the factor.
        halfway = torch.linalg.solve_triangular(factor, self._cross[..., outputs], upper=False)
        change = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
        return self.matrix[:, outputs] + change.mT

    def _energies(self, gram: Tensor) -> Tensor:
        """A view of the diagonal of ``gram``, without the entry of the bias."""
        diagonal = gram.diagonal(dim1=1, dim2=2)
        return diagonal[:, :-1] if self.with_bias else diagonal
