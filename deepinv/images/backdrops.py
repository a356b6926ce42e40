"""Plain backgrounds behind images. Photographs have skies and walls; synthetic images lack them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey

_EDGE = 0.6  # how steeply the outline falls, for each pixel of the image's side


def on_backdrops(images: Tensor, rng: RngKey, shard: slice, share: float) -> Tensor:
    """``images``, of which a ``share`` is cut to a random blob in front of a smooth colour."""
    if not share or not len(images):
        return images
    _, channels, height, width = images.shape

    def normal(name: str, *shape: int) -> Tensor:
        return to_device(rng.at(name).normal(shard, shape), images.device, images.dtype)

    def uniform(name: str) -> Tensor:
        return to_device(rng.at(name).uniform(shard), images.device, images.dtype).view(-1, 1, 1, 1)

    rows, columns = (
        torch.linspace(-1, 1, side, dtype=images.dtype, device=images.device)
        for side in (height, width)
    )
    top, left = (0.3 * normal(name, 1, 1, 1) for name in ("top", "left"))
    ripples, shading = F.interpolate(
        normal("fields", 2, 4, 4), (height, width), mode="bicubic"
    ).split(1, 1)
    inside = (
        0.7
        + 0.5 * uniform("radius")
        + 0.3 * ripples
        - torch.hypot(rows[:, None] - top, columns - left)
    )
    behind = (-_EDGE * max(height, width) * inside).sigmoid() * (uniform("chosen") < share)
    colour = 0.1 + 0.9 * uniform("brightness") + 0.1 * normal("colour", channels, 1, 1)
    return images.lerp((colour + 0.04 * shading).clamp(0, 1), behind)
