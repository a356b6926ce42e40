"""A random sample of a layer's rows, which bounds the cost of fitting a large feature map."""

import torch
from torch import Tensor

from deepinv.execution.precision import to_device
from deepinv.modules.conv_patches import ConvGeometry

_ROWS_PER_WEIGHT, _FEWEST_ROWS = 8, 8192


def rows_needed(width: int) -> int:
    """For a fit whose patches have ``width`` values."""
    return max(_ROWS_PER_WEIGHT * width, _FEWEST_ROWS)


def sample_rows(
    geometry: ConvGeometry, x: Tensor, y: Tensor, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Up to ``count`` patches of the input ``x``, and the same rows of the output ``y``."""
    if geometry.kernel:
        x, y = geometry.windows(x).movedim(1, x.ndim - 1), y.movedim(1, -1)
    else:
        x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(y.shape[:-1].numel(), generator=generator)[:count].sort().values
    index = tuple(to_device(one, x.device) for one in torch.unravel_index(chosen, y.shape[:-1]))
    patches, rows = (one[index].reshape(len(chosen), geometry.groups, -1) for one in (x, y))
    return patches.transpose(0, 1), rows.transpose(0, 1)
