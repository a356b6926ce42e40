"""Windows drawn from a reference with replacement, whose scores show what chance can do."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_DRAWN = 2**24  # samples in all windows together, whose indices take 64 MB
_BLOCKS = 2**14  # sums of samples. Their variance is within about 1% of the true one.
_BLOCKS_IN_WINDOW = 8
_COLUMNS = 256  # at a time, so that the blocks take 16 MB
_WINDOWS_AT_ONCE = 1024


class RandomWindows:
    """``windows`` windows of ``size`` samples each, out of ``count``. They are always the same.

    Where they would hold too many samples in all, each is put together from a few blocks of
    samples, which the windows share. Time and memory then hardly grow with ``size``.
    """

    def __init__(self, count: int, size: int, windows: int) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(choices: int, *shape: int) -> Tensor:
            return torch.randint(choices, shape, generator=generator, dtype=torch.int32)

        self._size = size
        self._blocks: Tensor | None = None
        if windows * size <= _MAX_DRAWN:
            self._members = draw(count, windows, size)
            return
        block_size, singles = divmod(size, _BLOCKS_IN_WINDOW)
        self._blocks = draw(count, _BLOCKS, block_size)
        blocks = count + draw(_BLOCKS, windows, _BLOCKS_IN_WINDOW)  # they follow the samples
        self._members = torch.cat((draw(count, windows, singles), blocks), 1)

    def scores(self, rows: Tensor) -> Tensor:
        """For each window, its size times the mean square of the average of its ``rows``."""
        squares = torch.zeros(len(self._members), dtype=torch.float64)
        for columns in rows.split(_COLUMNS, 1):
            table = self._with_blocks(columns.contiguous())
            for start in range(0, len(squares), _WINDOWS_AT_ONCE):
                span = slice(start, start + _WINDOWS_AT_ONCE)
                sums = F.embedding_bag(self._members[span], table, mode="sum")
                squares[span] += sums.square().sum(1)
        return squares / (self._size * rows.shape[1])

    def _with_blocks(self, rows: Tensor) -> Tensor:
        if self._blocks is None:
            return rows
        blocks = F.embedding_bag(self._blocks, rows, mode="sum")
        error_of_mean = blocks.mean(0) - self._blocks.shape[1] * rows.mean(0)
        return torch.cat((rows, blocks - error_of_mean))
