"""Random views of images, drawn for each sample by its global index."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.runtime.draws import Draws
from deepinv.runtime.precision import sent
from deepinv.synthesis.schedule import Tick
from deepinv.synthesis.source import GREY

View = Callable[[Tensor, Draws, slice, Tick], Tensor]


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
    rows, columns = sent(rows, images.device), sent(columns, images.device)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    moved = images.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1))
    return moved.view(count, channels, height, width)


@dataclass(frozen=True)
class Jitter:
    shift: float
    flip: bool

    def __call__(self, images: Tensor, draws: Draws, shard: slice, tick: Tick) -> Tensor:
        return jitter(images, draws, shard, shift=self.shift, flip=self.flip)


class Roll(Jitter):
    """DeepInversion's view: one cyclic shift and one flip for the whole batch."""

    def __call__(self, images: Tensor, draws: Draws, shard: slice, tick: Tick) -> Tensor:
        *offsets, coin = draws.uniform(slice(0, 3)).tolist()
        reaches = (round(self.shift * side) for side in tick.size)
        moves = [int(u * (2 * far + 1)) - far for u, far in zip(offsets, reaches, strict=True)]
        images = images.roll(moves, (2, 3))
        return images.flip(3) if self.flip and coin < 0.5 else images


@dataclass(frozen=True)
class Distortion:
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

    def __call__(self, images: Tensor, draws: Draws, shard: slice, tick: Tick) -> Tensor:
        count, channels, height, width = images.shape
        if not count:
            return images

        def signed(*name: str | int) -> Tensor:
            return 2 * draws.at(*name).uniform(shard) - 1

        def placed(x: Tensor) -> Tensor:
            return sent(x, images.device, images.dtype)

        # Interpolation blurs, and the images would sharpen to make up for it.
        exact = tick.progress > 0.96 and (height, width) == tick.size
        scale = 1 - (0 if exact else self.zoom) * draws.at("zoom").uniform(shard)
        angle = (0 if exact else self.rotation) * signed("angle")
        mirror = signed("flip").sign() if self.flip else 1
        cos, sin, reach = scale * angle.cos(), scale * angle.sin(), 1 - scale + 2 * self.shift
        across = [mirror * cos, -sin * height / width, reach * signed("columns")]
        down = [mirror * sin * width / height, cos, reach * signed("rows")]
        matrices = placed(torch.stack(across + down, dim=1).view(-1, 2, 3))
        grid = F.affine_grid(matrices, [count, channels, *tick.size], align_corners=False)
        mode = "nearest" if exact else "bilinear"
        views = F.grid_sample(images - self.fill, grid, mode, align_corners=False)
        views = views + (self.fill - GREY)

        strength = min(1.0, (1 - tick.progress) / 0.15)
        contrast = 1 + strength * self.colour * signed("contrast").view(-1, 1, 1, 1)
        tint = 0.3 * self.colour * placed(draws.at("tint").normal(shard, (channels, 1, 1)))
        # One field of noise serves all images: they do not see each other's.
        noise = self.noise * placed(draws.at("noise").normal(slice(0, 1), views.shape[1:]))
        return views * placed(contrast) + strength * (tint + noise) + GREY
