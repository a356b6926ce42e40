"""The normal equations of one layer, summed over batches and ranks."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint

WIDEST = 10_000  # the Gram matrix of a wider patch would take over 0.8 GB
_BLOCK = 512


def gram_hint(layer: str, width: int) -> AbstractContextManager[None]:
    """Name a layer's Gram matrix if memory runs out in this block. No setting makes it smaller."""
    return oom_hint(None, f"the Gram matrix of {layer} ({width:,} x {width:,})")


class Regression:
    """A ridge regression for one layer.

    For a layer whose weights are ``matrix``, as ``ConvGeometry.matrix`` gives them.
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
