"""Images drawn from random shapes and strokes. They need no data, statistics or gradient.

Overlapping shapes ("dead leaves") have the edges, flat colours and textures that noise lacks
(Baradad et al. 2021, arXiv 2106.05963). Rows of strokes and letters are for models that read.
"""

import math
import string
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.rng import RngKey
from deepinv.images.noise import pink_noise

_FINE = 2  # images are drawn this much larger and then averaged, which smooths their edges
_LETTERS = list(3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + 12 * " ")


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(max(low, high))))


def _leaves(count: int, height: int, width: int, random: np.random.Generator) -> Tensor:
    """For each pixel, the number of the shape on top, or 0. Later shapes tend to be smaller."""
    canvas = Image.new("L", (width, height))
    pen, reach = ImageDraw.Draw(canvas), random.choice([0.3, 0.5, 0.5])
    for index in range(1, count):
        radius = math.sqrt(height * width) * _log_uniform(random, 0.2, 0.7) / index**0.5
        sides = random.choice([3, 4, 4, 5, 20, 20])
        outline = np.exp(2j * np.pi * (np.arange(sides) + 0.5) / sides)
        outline = outline.real + 1j * outline.imag * _log_uniform(random, 0.15, 1.5)
        outline *= radius * np.exp(1j * random.choice([0, np.pi / 2, random.uniform(0, np.pi)]))
        left, top = (0.5 + random.uniform(-reach, reach, 2)) * (width, height)
        pen.polygon([(left + point.real, top + point.imag) for point in outline], fill=index)
    return torch.from_numpy(np.array(canvas)).long()


def _shapes(size: Sequence[int], rng: RngKey) -> Tensor:
    """Textured shapes in a few related colours, of which a quarter lie on a plain ground."""
    (channels, height, width), random = size, rng.generator()
    count = round(_log_uniform(random, 4, min(255, 3 * math.sqrt(height * width))))
    owner = _leaves(count, _FINE * height, _FINE * width, random)
    palette = random.normal(random.uniform(0.3, 0.65), random.uniform(0.12, 0.35), (8, 1))
    tints = random.normal(size=(8, channels)) + random.normal(size=channels) / 2
    palette = palette + _log_uniform(random, 0.03, 0.25) * tints
    colours = palette[random.integers(8, size=count)] + random.normal(0, 0.05, (count, 1))
    # Each shape has its own blend of fine grain, coarse shading and stripes.
    blends = np.exp(random.normal((-3.6, -2.8, -4.6), (1.0, 0.7, 1.4), (count, 3))).clip(max=0.25)
    if random.random() < 0.25:
        colours[0], blends[0] = random.choice([0, 1, colours[0, 0]]), 0
    table = torch.tensor(np.hstack((colours, blends)), dtype=torch.float32)
    colour, blend = F.avg_pool2d(table.T[:, owner], _FINE).split([channels, 3])
    grain, shading = (
        pink_noise((1, height, width), rng.at(name), slice(0, 1), variety=1, slope=slope)[0, 0]
        for name, slope in (("grain", 0.6), ("shading", 1.5))
    )
    down, across = random.normal(size=2) * _log_uniform(random, 0.15, 1.2)
    stripes = (down * torch.arange(height)[:, None] + across * torch.arange(width)).sin()
    textures = torch.stack(
        (4.5 * (grain - grain.mean()), 4.5 * (shading - shading.mean()), stripes)
    )
    return colour + (blend * textures).sum(0)


def _writing(size: Sequence[int], rng: RngKey) -> Tensor:
    """Rows of letters in Pillow's own font, or of random strokes. A low image has one row."""
    channels, random = size[0], rng.generator()
    height, width = _FINE * size[1], _FINE * size[2]
    canvas = Image.new("L", (width, height))
    pen, top, is_line = ImageDraw.Draw(canvas), 0.0, size[1] <= 64
    while top < height / 2 if is_line else top < height:
        row = height if is_line else _FINE * _log_uniform(random, 14, size[1] / 4)
        tall, left = max(4, row * random.uniform(0.55, 0.9)), random.uniform(0, width / 8)
        right, middle = random.uniform(width / 2, width), top + row / 2
        if random.random() < 0.7:
            text = "".join(random.choice(_LETTERS, max(1, int(1.8 * (right - left) / tall))))
            font, bold = ImageFont.load_default(tall), int(tall * random.uniform(0, 0.035))
            pen.text((left, middle), text, 255, font, "lm", stroke_width=bold)
        else:
            thickness = max(1, round(tall * random.uniform(0.05, 0.14)))
            for start in np.arange(left, right, tall):
                for path in random.integers(0, 4, (random.integers(2, 5), 3, 2)) * tall / 4:
                    points = [(start + x, middle - 0.4 * tall + y) for x, y in path]
                    pen.line(points, 255, thickness, "curve")
        top += row * random.uniform(1, 2.5)
    ink = F.avg_pool2d(torch.from_numpy(np.array(canvas))[None] / 255, _FINE)
    shades = random.uniform((0, 0.65), (0.3, 1))[:: random.choice([1, 1, -1]), None]
    colours = torch.tensor(shades + random.normal(0, 0.06, (2, channels))).float()[..., None, None]
    return colours[1].lerp(colours[0], ink)


def drawn_images(size: Sequence[int], rng: RngKey, shard: slice) -> Tensor:
    """Images in [0, 1] of ``size`` (channels, height, width), one for each index in ``shard``.

    Of every eight, one is writing, or six if ``size`` has the shape of a line of text. Every third
    has the noise of a camera.
    """
    written = 6 if size[2] >= 3 * size[1] else 1
    images = torch.empty(shard.stop - shard.start, *size, dtype=torch.float32)
    for index, image in enumerate(images, shard.start):
        own = rng.at(index)
        image.copy_((_writing if (7 - index) % 8 < written else _shapes)(size, own))
        if index % 3 == 2:
            strength = _log_uniform(own.at("strength").generator(), 0.02, 0.15)
            image += strength * own.at("noise").normal(slice(0, 1), size)[0]
    return images.clamp(0, 1)
