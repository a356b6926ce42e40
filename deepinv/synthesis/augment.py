"""Shifts and flips, drawn for each sample by its global index."""

import torch
from torch import Tensor

from deepinv.runtime.draws import Draws


def jitter(images: Tensor, draws: Draws, shard: slice, *, shift: float, flip: bool) -> Tensor:
    """Move each image by up to ``shift`` of its size, repeating the border, and mirror half."""
    count, channels, height, width = images.shape

    def positions(axis: str, size: int) -> Tensor:
        reach = round(shift * size)
        offsets = draws.at(axis).integers(shard, 2 * reach + 1) - reach
        return (torch.arange(size) + offsets[:, None]).clamp(0, size - 1)

    rows, columns = positions("rows", height), positions("columns", width)
    if flip:
        mirrored = draws.at("flip").integers(shard, 2).bool()
        columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).flatten(1).to(images.device)
    moved = images.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1))
    return moved.view(count, channels, height, width)
