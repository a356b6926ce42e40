"""Image files of more than 8 bits, which do not say what value is white."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from deepinv.errors import UserError


class Range(NamedTuple):
    """The lowest and highest value in a file, and what would be white in a file of its type."""

    low: float
    high: float
    white: int

    @property
    def is_valid(self) -> bool:
        """Resampling floats overshoots a little."""
        return -0.1 * self.white <= self.low and self.high <= 1.1 * self.white

    @property
    def is_telling(self) -> bool:
        """False of 12 or 14 bits in a 16-bit file, and of a dark picture, which look alike."""
        return self.is_valid and (self.white == 1 or self.high > self.white / 4)


def range_of(file: Any) -> Range | None:
    """That of a file that has just been opened, or ``None`` if it has 8 bits."""
    if file.mode == "F" or file.mode.startswith("I"):
        values = np.asarray(file)
        low, high = float(values.min()), float(values.max())
        return Range(low, high, 65535 if file.mode != "F" else 1 if high <= 1.1 else 255)
    if re.search(r";16[BLN]", str(file.tile)):  # of colours, Pillow keeps the upper 8 bits
        values = np.asarray(file.convert("RGB"))
        return Range(256 * int(values.min()), 256 * int(values.max()) + 255, 65535)
    return None


def to_8_bits(
    image: Image.Image, found: Range, is_usual_white: Callable[[int], bool]
) -> Image.Image:
    """``is_usual_white`` says whether other files show that a dim one is merely dark."""
    is_black = found.low == found.high == 0
    if not (found.is_telling or is_black or (found.is_valid and is_usual_white(found.white))):
        raise UserError(
            f"its values run from {found.low:g} to {found.high:g}, so it is unclear what is white. "
            "Scale the images to 0..255 in 8 bits, 0..65535 in 16 bits, or 0..1 in floats"
        )
    if len(image.getbands()) > 1:
        return image
    values = np.asarray(image, np.float64) * (255 / found.white)
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
