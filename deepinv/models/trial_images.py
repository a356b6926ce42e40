"""Images from 0 to 1 to try a network on. They are on the CPU, and the same in every job."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FEW_IMAGES = 6
_MOST_IMAGES = 32
_PIXELS = 2**18  # in all images of shapes, so that a large model answers within a second
_SHAPES = 12  # in an image


def white_noise(count: int, size: Sequence[int]) -> Tensor:
    return torch.rand(count, *size, generator=torch.Generator().manual_seed(0))


def block_images(size: tuple[int, int, int]) -> Tensor:
    """A few images of coarse and fine blocks. A model answers all white noise alike."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(_FEW_IMAGES, *size, generator=generator) / 10
    for cells, channels in ((2, 1), (5, size[0]), (16, 1)):
        blocks = torch.rand(len(images), channels, cells, cells, generator=generator)
        images += 0.3 * torch.nn.functional.interpolate(blocks, size[1:])
    return (1.5 * images - 0.25).clamp(0, 1)


def shape_images(size: tuple[int, int, int]) -> Tensor:
    """Images of ever smaller ellipses, which differ enough to bring out several classes."""
    channels, height, width = size
    count = min(max(_PIXELS // (height * width), _FEW_IMAGES), _MOST_IMAGES)
    generator = torch.Generator().manual_seed(1)
    ys, xs = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    images = torch.rand(count, channels, 1, 1, generator=generator)
    for index in range(_SHAPES):
        y, x, length, breadth, turn, grey = torch.rand(6, count, 1, 1, 1, generator=generator)
        colour = torch.rand(count, channels, 1, 1, generator=generator).lerp(grey, 0.5)
        down, across = ys - 1.6 * (y - 0.5), xs - 1.6 * (x - 0.5)
        cos, sin = (math.pi * turn).cos(), (math.pi * turn).sin()
        along = (cos * down + sin * across) / (0.2 + length)
        aside = (cos * across - sin * down) / (0.2 + breadth)
        images = torch.where(along.hypot(aside) < 0.9 * 0.85**index, colour, images)
    return images
