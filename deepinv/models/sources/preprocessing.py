"""Measure what a model's own transform does to probe images, so that ours does the same."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from deepinv.errors import UserError, error_context

Transform = Callable[[Image.Image], Any]

_SQUARE, _WIDE, _TALL = (389, 389), (301, 487), (487, 301)
_COLOUR = np.array([200, 120, 40, 160])
_TOLERANCE = 2 / 255  # the mean error on a ramp: resampling filters and their rounding differ


@dataclass(frozen=True)
class Framing:
    """How a photograph is fitted to a model: its central share ``crop`` is scaled to the size.

    Unless it ``is_stretched``, its longer side is cut further. A ``crop`` above 1 adds a black
    border. With a ``refusal``, the model's way is none of these.
    """

    crop: float = 1.0
    is_stretched: bool = False
    refusal: str | None = None

    def fit(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """An image that has the size already is left as it is."""
        return image if image.size == (width, height) else self.resample(image, height, width)

    def resample(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if self.refusal:
            raise UserError(self.refusal)
        if self.crop > 1:
            across, down = (image.width / width, image.height / height)
            if not self.is_stretched:
                across = down = min(across, down)
            x, y = self.crop * across * width, self.crop * down * height
            left, top = (image.width - x) / 2, (image.height - y) / 2
            padded = image.crop((left, top, left + x, top + y))
            return padded.resize((width, height), Image.Resampling.BICUBIC)
        bleed = (1 - self.crop) / 2
        if not self.is_stretched:
            return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC, bleed)
        left, top = bleed * image.width, bleed * image.height
        box = (left, top, image.width - left, image.height - top)
        return image.resize((width, height), Image.Resampling.BILINEAR, box)


def _picture(size: tuple[int, int], channels: int, values: Any) -> Image.Image:
    pixels = np.broadcast_to(values, (*size, channels)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def _ramp(size: tuple[int, int], channels: int, axis: int) -> Image.Image:
    """Each pixel's brightness is its place along ``axis``, dithered along the other."""
    places = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in size), indexing="ij"))
    values = 255 * places[axis] + (10 * places[1 - axis]) % 1 - 0.5
    return _picture(size, channels, values[..., None])


def _apply(transform: Transform, picture: Image.Image) -> np.ndarray:
    """The result as (H, W, C)."""
    with error_context("it fails on a probe image"):
        output = torch.as_tensor(transform(picture)).detach().cpu().double().numpy()
    if output.ndim != 3 or len(output) > 4:
        raise UserError(f"it turns an image into a tensor of shape {output.shape}")
    return output.transpose(1, 2, 0)


def _numbers(settings: Any) -> list[float]:
    if isinstance(settings, Mapping | list | tuple):
        parts = settings.values() if isinstance(settings, Mapping) else settings
        return [number for part in parts for number in _numbers(part)]
    return [settings] if isinstance(settings, float) else []


def _snap(value: float, exact: Iterable[float], tolerance: float) -> float:
    """The first of ``exact`` that a measured ``value`` agrees with, or else that."""
    near = (x for x in exact if math.isclose(x, value, rel_tol=tolerance, abs_tol=1e-7))
    return next(near, float(value))


def _measure_colours(transform: Transform, channels: int, exact: list[float]) -> dict[str, Any]:
    def centre(values: Any) -> np.ndarray:
        output = _apply(transform, _picture(_SQUARE, channels, values))
        return output[output.shape[0] // 2, output.shape[1] // 2]

    black, white, mixed = centre(0), centre(255), centre(_COLOUR[:channels])
    if len(black) == channels and (white > black).all():
        mean, std = -black / (white - black), 1 / (white - black)
        for order, step in (("rgb", 1), ("bgr", -1)):
            if np.allclose(255 * (mixed * std + mean), _COLOUR[:channels][::step], atol=0.6):
                return {
                    "mean": [_snap(value, exact, 1e-5) for value in mean],
                    "std": [_snap(value, exact, 1e-5) for value in std],
                    "channel_order": order,
                }
    raise UserError("it changes colours by more than a fixed mean and std for each channel")


def _kept_share(seen: np.ndarray, axis: int) -> float:
    """How much of a ramp along ``axis`` is left in the image ``seen``."""
    middle = seen[tuple(slice(side // 5, side - side // 5) for side in seen.shape[:2])]
    line = middle.mean((1 - axis, 2))
    return float(np.polyfit(np.arange(len(line)), line, 1)[0] * seen.shape[axis])


def _measure_framing(
    see: Callable[[Image.Image], np.ndarray], channels: int, exact: list[float]
) -> dict[str, Any]:
    sizes = (_SQUARE, _WIDE, _TALL)
    ramps = {(size, axis): _ramp(size, channels, axis) for size in sizes for axis in (0, 1)}
    seen = {key: see(ramp) for key, ramp in ramps.items()}
    height, width, _ = seen[_SQUARE, 0].shape
    is_sized = see(_ramp((448, 448), channels, 0)).shape[:2] == (height, width)
    found = {"input_size": (channels, height, width) if is_sized else None}
    share, side = max((_kept_share(seen[_SQUARE, i], i), (height, width)[i]) for i in (0, 1))
    if 0.1 < share < 1.5:
        crop = _snap(share, [*exact, side / round(side / share)], max(1 / side, 0.003))

        def error(resize: str) -> float:
            """At each output's own size, for a transform that keeps a photograph's proportions."""
            framing = Framing(crop, resize == "stretch")
            ours: Any = {key: framing.resample(ramps[key], *seen[key].shape[:2]) for key in seen}
            return max(np.abs(np.atleast_3d(ours[key]) / 255 - seen[key]).mean() for key in seen)

        errors = {resize: error(resize) for resize in ("crop", "stretch")}
        best = "stretch" if errors["stretch"] < errors["crop"] - _TOLERANCE else "crop"
        if errors[best] < _TOLERANCE + 1 / min(height, width):
            return found | {"crop": crop, "resize": best}
    return found | {"resize": None, "doubt": "it pads photographs, or cuts them off centre"}


def measure_transform(transform: Transform, channels: int, settings: Any) -> dict[str, Any]:
    """The fields of a ``NetworkInfo`` that ``transform`` settles, and a ``doubt`` if not all.

    It maps a picture to a tensor (C, H, W). Its ``settings`` only supply the last digits of
    numbers that were measured.
    """
    exact = [0.0, 1.0, *_numbers(settings)]
    try:
        if channels > len(_COLOUR):
            raise UserError(f"no picture has {channels} channels to try it on")
        colours = _measure_colours(transform, channels, exact)

        def see(picture: Image.Image) -> np.ndarray:
            return _apply(transform, picture) * colours["std"] + colours["mean"]

        return colours | _measure_framing(see, channels, exact)
    except UserError as error:
        return {"doubt": str(error)}
