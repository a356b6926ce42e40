"""Random crops, which make a model about as sure of synthetic images as it is of photographs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.images.noise import GREY

_SMALLEST_AREA = 0.3
_LEAVES = 40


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


def occluded(images: Tensor, rng: RngKey, shard: slice) -> Tensor:
    """``images`` under ever smaller ellipses and rectangles, through which their texture shows.

    This "dead leaves" pattern has the sharp edges and flat colours that noise lacks, and in which
    photographs drive a channel furthest.
    """
    channels, height, width = images.shape[1:]
    draws = rng.at("leaves").normal(shard, (_LEAVES, 5 + channels, 1, 1))
    rows, columns = (
        torch.linspace(0, 1, side, device=images.device, dtype=images.dtype)
        for side in (height, width)
    )
    texture = GREY + (images - GREY) / 2
    for index, leaf in enumerate(to_device(draws, images.device, images.dtype).unbind(1)):
        top, left, tall, wide = torch.special.ndtr(leaf[:, :4]).split(1, 1)
        size, power = 0.4 / (index + 1) ** 0.7, 2 if index % 2 else 16
        down = (rows[:, None] - top) / (size * (0.3 + tall))
        across = (columns - left) / (size * (0.3 + wide))
        colour = 0.3 * leaf[:, 4:5] + 0.12 * leaf[:, 5:]
        images = torch.where(down**power + across**power < 1, texture + colour, images)
    return images.clamp(0, 1)
