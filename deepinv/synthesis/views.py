"""The random views through which the model sees the images while they are optimised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.images.noise import GREY
from deepinv.images.views import jitter
from deepinv.synthesis.schedule import Size, StepInfo
from deepinv.synthesis.stack import Stack

View = Callable[[Tensor, RngKey, Stack, StepInfo], Tensor]

_EXACT_FROM = 0.96  # the share of the steps after which views are no longer interpolated
_TINT = 0.3  # the standard deviation of a channel's offset, as a share of ``colour``
_FADING = 0.15  # the last share of the steps, over which tint and noise fade out


@dataclass(frozen=True)
class Jitter:
    """A random shift and flip of each image."""

    shift: float
    flip: bool

    def __call__(self, images: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        return jitter(images, rng, stack.images, shift=self.shift, flip=self.flip)


@dataclass(frozen=True)
class PooledJitter:
    """A random shift of each image, averaged down to a size that the model takes as it is.

    ``accepted`` has that size for each coarse stage of the schedule that has one.
    """

    shift: float
    accepted: Mapping[Size, Size]

    def __call__(self, images: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        views = jitter(images, rng, stack.images, shift=self.shift, flip=False)
        if info.size in self.accepted:
            return F.adaptive_avg_pool2d(views, self.accepted[info.size])
        return views


@dataclass(frozen=True)
class Roll:
    """DeepInversion's view: one cyclic shift and one flip for a whole group."""

    shift: float
    flip: bool

    def _rolled(self, images: Tensor, draws: list[float]) -> Tensor:
        down, across, flipping = draws
        moves = []
        for draw, side in zip((down, across), images.shape[2:], strict=True):
            max_shift = round(self.shift * side)
            moves.append(int(draw * (2 * max_shift + 1)) - max_shift)
        images = images.roll(moves, (2, 3))
        return images.flip(3) if self.flip and flipping < 0.5 else images

    def __call__(self, images: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        draws = rng.uniform(slice(stack.groups.start, stack.groups.stop), [3]).tolist()
        return torch.cat(list(map(self._rolled, images.split(stack.local_sizes), draws)))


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

    def __call__(self, images: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        if not len(images):
            return images
        views = self._moved(images, rng, stack, info)
        if self.colour or self.noise:
            return self._recoloured(views, rng, stack, info)
        return views

    def _moved(self, images: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        count, channels, height, width = images.shape
        # Interpolation blurs, and the images would sharpen to make up for it.
        is_rigid = not (self.zoom or self.rotation)
        is_exact = (is_rigid or info.progress > _EXACT_FROM) and (height, width) == info.size
        zoom, rotation = (0.0, 0.0) if is_exact else (self.zoom, self.rotation)

        draws = 2 * rng.at("moves").uniform(stack.images, [5]) - 1
        zooming, turning, flipping, left, top = draws.unbind(1)
        scale = 1 - zoom * (zooming + 1) / 2
        cos, sin = scale * (rotation * turning).cos(), scale * (rotation * turning).sin()
        mirror = flipping.sign() if self.flip else 1
        max_shift = 1 - scale + 2 * self.shift
        first_row = [mirror * cos, -sin * height / width, max_shift * left]
        second_row = [mirror * sin * width / height, cos, max_shift * top]
        matrices = torch.stack(first_row + second_row, dim=1).view(-1, 2, 3)

        matrices = to_device(matrices, images.device, images.dtype)
        grid = F.affine_grid(matrices, [count, channels, *info.size], align_corners=False)
        mode = "nearest" if is_exact else "bilinear"
        return F.grid_sample(images - self.fill, grid, mode, align_corners=False) + self.fill

    def _recoloured(self, views: Tensor, rng: RngKey, stack: Stack, info: StepInfo) -> Tensor:
        strength = min(1.0, (1 - info.progress) / _FADING)
        draws = rng.at("colours").uniform(stack.images, [1 + views.shape[1], 1, 1])
        contrast = 1 + strength * self.colour * (2 * draws[:, :1] - 1)
        normal_draws = torch.special.ndtri(draws[:, 1:].clamp(min=1e-9))
        tint = _TINT * strength * self.colour * normal_draws
        offset = GREY * (1 - contrast) + tint
        contrast, offset = (to_device(x, views.device, views.dtype) for x in (contrast, offset))

        # One field of noise serves all images of a group: they do not see each other's.
        groups = slice(stack.groups.start, stack.groups.stop)
        noise = rng.at("noise").normal_on(views.device, groups, views.shape[1:]).to(views.dtype)
        if len(noise) > 1:
            noise = noise.index_select(0, stack.group_of_each_image(views.device))
        return views * contrast + (offset + strength * self.noise * noise)
