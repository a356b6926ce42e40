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
    if not tint:
        return crops
    centre = crops.mean((1, 2, 3), keepdim=True)
    contrast = placed(1 + tint * signed("contrast")).view(-1, 1, 1, 1)
    colour = placed(rng.at("tint").normal(shard, (images.shape[1] + 1, 1, 1)))
    shift = 0.3 * tint * (colour[:, :1] + colour[:, 1:] / 2)
    return ((crops - centre) * contrast + centre + shift).clamp(0, 1)
