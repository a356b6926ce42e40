"""Random views of images, drawn for each sample by its global index.

``shard`` holds the global indices of ``images``, so a view does not depend on the number of ranks.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey

_SMALLEST_AREA = 0.3
_EDGE = 0.6  # how steeply the outline falls, for each pixel of the image's side


def _like(images: Tensor, x: Tensor) -> Tensor:
    return to_device(x, images.device, images.dtype)


def _signed(rng: RngKey, shard: slice, name: str) -> Tensor:
    """For each image, a number from -1 to 1."""
    return 2 * rng.at(name).uniform(shard) - 1


def _coordinates(images: Tensor, start: float) -> tuple[Tensor, Tensor]:
    """Those of the rows and of the columns, from ``start`` to 1, shaped to broadcast."""
    rows, columns = (
        torch.linspace(start, 1, side, dtype=images.dtype, device=images.device)
        for side in images.shape[2:]
    )
    return rows[:, None], columns


def jitter(images: Tensor, rng: RngKey, shard: slice, *, shift: float, flip: bool) -> Tensor:
    """Move each image by up to ``shift`` of its size, repeating the border, and mirror half."""
    count, channels, height, width = images.shape

    def positions(axis: str, size: int) -> Tensor:
        reach = round(shift * size)
        offsets = rng.at(axis).integers(shard, 2 * reach + 1) - reach
        return (torch.arange(size) + offsets[:, None]).clamp(0, size - 1)

    rows, columns = positions("rows", height), positions("columns", width)
    if flip:
        mirrored = rng.at("flip").integers(shard, 2).bool()
        columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    rows, columns = to_device(rows, images.device), to_device(columns, images.device)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    moved = images.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1))
    return moved.view(count, channels, height, width)


def random_crops(
    images: Tensor, rng: RngKey, shard: slice, *, flip: bool, tint: float = 0.0
) -> Tensor:
    """30 to 100% of each image's area at full size. ``tint`` varies contrast and colour.

    They make a model about as sure of synthetic images as it is of photographs.
    """
    if not len(images):
        return images
    signed = partial(_signed, rng, shard)
    side = (1 - (1 - _SMALLEST_AREA) * rng.at("area").uniform(shard)).sqrt()
    zero, mirror = torch.zeros_like(side), signed("flip").sign() if flip else 1
    entries = [mirror * side, zero, (1 - side) * signed("left")]
    entries += [zero, side, (1 - side) * signed("top")]
    matrices = _like(images, torch.stack(entries, 1).view(-1, 2, 3))
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return tinted(crops, rng, shard, tint)


def tinted(images: Tensor, rng: RngKey, shard: slice, amount: float) -> Tensor:
    """``images`` with their contrast changed by up to ``amount``, and their colour with it."""
    if not amount:
        return images
    contrast = _like(images, 1 + amount * _signed(rng, shard, "contrast"))
    colour = _like(images, rng.at("tint").few_normals(shard, (images.shape[1] + 1, 1, 1)))
    centre = images.mean((1, 2, 3), keepdim=True)
    shift = 0.3 * amount * (colour[:, :1] + colour[:, 1:] / 2)
    return ((images - centre) * contrast.view(-1, 1, 1, 1) + centre + shift).clamp(0, 1)


def on_backdrops(images: Tensor, rng: RngKey, shard: slice, share: float) -> Tensor:
    """``images``, of which a ``share`` is cut to a random blob in front of a smooth colour.

    Photographs have skies and walls, which synthetic images lack.
    """
    if not share or not len(images):
        return images
    _, channels, height, width = images.shape

    def normal(name: str, *shape: int) -> Tensor:
        return _like(images, rng.at(name).few_normals(shard, shape))

    def uniform(name: str) -> Tensor:
        return _like(images, rng.at(name).uniform(shard)).view(-1, 1, 1, 1)

    rows, columns = _coordinates(images, -1)
    top, left = (0.3 * normal(name, 1, 1, 1) for name in ("top", "left"))
    fields = F.interpolate(normal("fields", 2, 4, 4), (height, width), mode="bicubic")
    ripples, shading = fields.split(1, 1)
    inside = 0.7 + 0.5 * uniform("radius") + 0.3 * ripples - torch.hypot(rows - top, columns - left)
    behind = (-_EDGE * max(height, width) * inside).sigmoid() * (uniform("chosen") < share)
    colour = 0.1 + 0.9 * uniform("brightness") + 0.1 * normal("colour", channels, 1, 1)
    return images.lerp((colour + 0.04 * shading).clamp(0, 1), behind)
