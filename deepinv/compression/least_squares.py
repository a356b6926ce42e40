"""Least squares for one convolution or linear layer, which pruning and quantization share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint
from deepinv.execution.precision import to_device
from deepinv.modules.conv_patches import ConvGeometry

_ROWS_PER_WEIGHT, _FEWEST_ROWS = 8, 8192
WIDEST = 10_000  # the Gram matrix of a wider patch would take over 0.8 GB
_BLOCK = 512


@dataclass(frozen=True)
class Views:
    """Batches of augmented images, shared among the ranks.

    ``make`` gives the images for a slice of an endless series. The ranks take turns at it.
    """

    make: Callable[[slice], Tensor]
    batch_size: int
    group: Group

    def starts(self, count: int) -> range:
        """Where this rank's batches begin, of the whole ones that cover ``count`` images."""
        return range(self.group.rank * self.batch_size, count, self.group.size * self.batch_size)

    def at(self, start: int) -> Tensor:
        return self.make(slice(start, start + self.batch_size))

    def __call__(self, count: int) -> Iterator[Tensor]:
        return map(self.at, self.starts(count))


def rows_needed(width: int) -> int:
    """For a fit whose patches have ``width`` values."""
    return max(_ROWS_PER_WEIGHT * width, _FEWEST_ROWS)


def sample_rows(
    geometry: ConvGeometry, x: Tensor, y: Tensor, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Up to ``count`` patches of the input ``x``, and the same rows of the output ``y``.

    A random sample bounds the cost of fitting a large feature map.
    """
    if geometry.kernel:
        x, y = geometry.windows(x).movedim(1, x.ndim - 1), y.movedim(1, -1)
    else:
        x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(y.shape[:-1].numel(), generator=generator)[:count].sort().values
    if len(chosen) < y.shape[:-1].numel():
        index = np.unravel_index(chosen.numpy(), y.shape[:-1])
        x, y = (one[tuple(to_device(torch.tensor(k), x.device) for k in index)] for one in (x, y))
    patches, rows = (one.reshape(len(chosen), geometry.groups, -1) for one in (x, y))
    return patches.transpose(0, 1), rows.transpose(0, 1)


def gram_hint(layer: str, width: int) -> AbstractContextManager[None]:
    """Name a layer's Gram matrix if memory runs out in this block. No setting makes it smaller."""
    return oom_hint(None, f"the Gram matrix of {layer} ({width:,} x {width:,})")


class Regression:
    """A ridge regression for one layer: its normal equations, summed over batches and ranks.

    The layer's weights are ``matrix``, as ``ConvGeometry.matrix`` gives them.
    """

    def __init__(self, matrix: Tensor, with_bias: bool) -> None:
        groups, outputs, width = matrix.shape
        self.matrix, self.with_bias = matrix.detach().double(), with_bias
        self.rows = self.matrix.new_zeros(())
        with gram_hint("a layer", width):
            self.gram = self.matrix.new_zeros(groups, width, width)
        self._cross = self.matrix.new_zeros(groups, width, outputs)

    def add(self, patches: Tensor, errors: Tensor | None = None) -> None:
        """``errors`` are the rows that the layer should give, less those that it gives."""
        self.rows += patches.shape[1]
        for start in range(0, patches.shape[-1], _BLOCK):  # by symmetry, half of the products
            stop = start + _BLOCK
            block = patches[..., start:stop].mT @ patches[..., start:]
            self.gram[:, start:stop, start:] += block
        if errors is not None:
            self._cross += patches.mT @ errors

    def finish(self, group: Group, damping: float, scarce_damping: float = 0.0) -> None:
        """Merge the ranks, and hold each weight to its value by ``damping`` x the mean energy.

        The images may leave a channel quiet that real ones do not. So the mean is over all groups,
        where a depthwise channel would be alone. A bias is hardly held. ``scarce_damping`` is
        added for each weight per row, as a fit on few rows follows their noise.
        """
        for total in (self.rows, self.gram, self._cross):
            all_reduce_sum(total, group)
        for stop in range(_BLOCK, self.gram.shape[-1], _BLOCK):
            self.gram[:, stop:, stop - _BLOCK : stop] = self.gram[:, stop - _BLOCK : stop, stop:].mT
        diagonal = self.gram.diagonal(dim1=1, dim2=2)
        weights = diagonal[:, :-1] if self.with_bias else diagonal
        damping += scarce_damping * weights.shape[1] / max(float(self.rows), 1)
        weights += damping * weights.mean() + 1e-12
        diagonal *= 1 + 1e-4

    def solution(self, damping: float = 0.0) -> Tensor:
        """The fitted matrix, with its weights held by a further ``damping`` x the mean energy."""
        gram = self.gram.clone() if damping else self.gram
        if damping:
            weights = gram.diagonal(dim1=1, dim2=2)[:, : gram.shape[-1] - self.with_bias]
            weights += damping * weights.mean()
        factor = torch.linalg.cholesky(gram)  # cholesky_solve would copy it
        half = torch.linalg.solve_triangular(factor, self._cross, upper=False)
        return self.matrix + torch.linalg.solve_triangular(factor.mT, half, upper=True).mT
