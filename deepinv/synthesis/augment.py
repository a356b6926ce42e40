"""Random views of images, drawn for each sample by its global index."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.images.noise import GREY
from deepinv.synthesis.schedule import StepInfo

View = Callable[[Tensor, RngKey, slice, StepInfo], Tensor]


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


@dataclass(frozen=True)
class Jitter:
    """A random shift and flip of each image."""

    shift: float
    flip: bool

    def __call__(self, images: Tensor, rng: RngKey, shard: slice, info: StepInfo) -> Tensor:
        return jitter(images, rng, shard, shift=self.shift, flip=self.flip)


class Roll(Jitter):
    """DeepInversion's view: one cyclic shift and one flip for the whole batch."""

    def __call__(self, images: Tensor, rng: RngKey, shard: slice, info: StepInfo) -> Tensor:
        *offsets, coin = rng.uniform(slice(0, 3)).tolist()
        reaches = (round(self.shift * side) for side in info.size)
        moves = [int(u * (2 * far + 1)) - far for u, far in zip(offsets, reaches, strict=True)]
        images = images.roll(moves, (2, 3))
        return images.flip(3) if self.flip and coin < 0.5 else images


@dataclass(frozen=True)
class RandomDistortion:
    """Zoom, rotation, shift, flip, a change of contrast and colour, and noise.

    A pattern that fools only this model does not survive them; an object does. They fade out
    towards the end, when the statistics must hold for the images themselves.
    """

    shift: float
    flip: bool
    zoom: float
    rotation: float
    colour: float
    noise: float
    fill: float = GREY

    def __call__(self, images: Tensor, rng: RngKey, shard: slice, info: StepInfo) -> Tensor:
        count, channels, height, width = images.shape
        if not count:
            return images

        def signed(*name: str | int) -> Tensor:
            return 2 * rng.at(*name).uniform(shard) - 1

        def placed(x: Tensor) -> Tensor:
            return to_device(x, images.device, images.dtype)

        # Interpolation blurs, and the images would sharpen to make up for it.
        is_rigid = not (self.zoom or self.rotation)
        exact = (is_rigid or info.progress > 0.96) and (height, width) == info.size
        scale = 1 - (0 if exact else self.zoom) * rng.at("zoom").uniform(shard)
        angle = (0 if exact else self.rotation) * signed("angle")
        mirror = signed("flip").sign() if self.flip else 1
        cos, sin, reach = scale * angle.cos(), scale * angle.sin(), 1 - scale + 2 * self.shift
        across = [mirror * cos, -sin * height / width, reach * signed("columns")]
        down = [mirror * sin * width / height, cos, reach * signed("rows")]
        matrices = placed(torch.stack(across + down, dim=1).view(-1, 2, 3))
        grid = F.affine_grid(matrices, [count, channels, *info.size], align_corners=False)
        mode = "nearest" if exact else "bilinear"
        views = F.grid_sample(images - self.fill, grid, mode, align_corners=False)
        views = views + (self.fill - GREY)
        if not (self.colour or self.noise):
            return views + GREY

        strength = min(1.0, (1 - info.progress) / 0.15)
        contrast = 1 + strength * self.colour * signed("contrast").view(-1, 1, 1, 1)
        tint = 0.3 * self.colour * placed(rng.at("tint").normal(shard, (channels, 1, 1)))
        # One field of noise serves all images: they do not see each other's.
        noise = self.noise * placed(rng.at("noise").normal(slice(0, 1), views.shape[1:]))
        return views * placed(contrast) + strength * (tint + noise) + GREY
