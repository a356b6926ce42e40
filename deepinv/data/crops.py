"""Random crops, which make a model about as sure of synthetic images as it is of photographs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.core.precision import to_device
from deepinv.core.rng import RngKey

_SMALLEST_AREA = 0.3


def random_crops(
    images: Tensor, rng: RngKey, shard: slice, *, flip: bool, tint: float = 0.0
) -> Tensor:
    """30 to 100% of each image's area at full size. ``tint`` varies contrast and colour."""
    if not len(images):
        return images

    def signed(*name: str | int) -> Tensor:
        return 2 * rng.at(*name).uniform(shard) - 1

    def placed(x: Tensor) -> Tensor:
        return to_device(x, images.device, images.dtype)

    side = (1 - (1 - _SMALLEST_AREA) * rng.at("area").uniform(shard)).sqrt()
    zero, mirror = torch.zeros_like(side), signed("flip").sign() if flip else 1
    entries = [
        mirror * side,
        zero,
        (1 - side) * signed("left"),
        zero,
        side,
        (1 - side) * signed("top"),
    ]
    grid = F.affine_grid(placed(torch.stack(entries, 1).view(-1, 2, 3)), list(images.shape), False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return tinted(crops, rng, shard, tint)


def tinted(images: Tensor, rng: RngKey, shard: slice, amount: float) -> Tensor:
    """``images`` with their contrast changed by up to ``amount``, and their colour with it."""
    if not amount:
        return images
    contrast = 1 + amount * (2 * rng.at("contrast").uniform(shard) - 1)
    colour = rng.at("tint").normal(shard, (images.shape[1] + 1, 1, 1))
    contrast, colour = (to_device(x, images.device, images.dtype) for x in (contrast, colour))
    centre = images.mean((1, 2, 3), keepdim=True)
    shift = 0.3 * amount * (colour[:, :1] + colour[:, 1:] / 2)
    return ((images - centre) * contrast.view(-1, 1, 1, 1) + centre + shift).clamp(0, 1)
