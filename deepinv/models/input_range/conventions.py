"""Ways to normalise images, and how well each explains the inputs that a network remembers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.errors import setting
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.remembered import Remembered

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_IMAGENET_GREY_MEAN = (0.449,)
_IMAGENET_GREY_STD = (0.226,)

# These are of images from 0 to 1. Photographs have a mean of about 0.45 and a spread of 0.26.
_PHOTOGRAPH_MEANS = (0.3, 0.65)
_PHOTOGRAPH_SPREADS = (0.19, 0.34)
_PHOTOGRAPH_TINT = 0.15  # the most by which the means of their channels differ
_LOW_CONTRAST = 0.15  # few data sets have less spread
_LEAST_SPREAD = 0.01  # under three grey levels. Photographs that are off by 255 give 0.005
_MEAN_SLACK = 0.03  # for noise that was added in training, and is not in the error of the fit
_SPREAD_SLACK = 1.1  # a factor. Images of only black and white were found up to 1.08 times too wide


class Convention(NamedTuple):
    """The settings of those names. ``mean`` and ``std`` are in the network's order of channels."""

    mean: Sequence[float]
    std: Sequence[float]
    scale: int = 1

    @classmethod
    def of(cls, model: ImageModel) -> "Convention":
        step = -1 if model.is_bgr else 1
        return cls(model.mean.flatten().tolist()[::step], model.std.flatten().tolist()[::step])

    def value_of(self, brightness: float) -> Tensor:
        """What the network gets for that, from 0 for black to 1 for white."""
        mean, std = torch.tensor(self.mean), torch.tensor(self.std)
        return (self.scale * brightness - mean) / std

    @property
    def width(self) -> Tensor:
        return self.value_of(1) - self.value_of(0)

    def normalise(self, images: Tensor) -> Tensor:
        return self.value_of(0).view(-1, 1, 1) + self.width.view(-1, 1, 1) * images

    @property
    def text(self) -> str:
        """As a user would give it."""
        mean, std = (",".join(f"{x:.3g}" for x in values) for values in (self.mean, self.std))
        given = {"mean": f"[{mean}]", "std": f"[{std}]", "scale": self.scale}
        return " ".join(f"{setting(key)}={value}" for key, value in given.items())


ZERO_TO_ONE = Convention(mean=[0], std=[1])
MINUS_ONE_TO_ONE = Convention(mean=[0.5], std=[0.5])
ZERO_TO_255 = Convention(mean=[0], std=[1], scale=255)


def usual_conventions(channels: int, *, is_bgr: bool) -> list[Convention]:
    if channels == 3:
        step = -1 if is_bgr else 1
        imagenet = Convention(_IMAGENET_MEAN[::step], _IMAGENET_STD[::step])
    else:
        imagenet = Convention(_IMAGENET_GREY_MEAN, _IMAGENET_GREY_STD)
    return [ZERO_TO_ONE, MINUS_ONE_TO_ONE, imagenet, ZERO_TO_255]


class TrainingImages:
    """What the ``remembered`` inputs were as images from 0 to 1, if ``convention`` was theirs."""

    def __init__(self, remembered: Remembered, convention: Convention) -> None:
        width = float(convention.width.mean())
        self.convention = convention
        self.mean = (remembered.mean - convention.value_of(0)) / convention.width
        self.mean_error = remembered.mean_error / convention.width
        self.spread = remembered.spread / width
        self.least_spread = remembered.least_spread / width

    @property
    def _off_centre(self) -> Tensor:
        """The least by which each channel's mean may differ from middle grey."""
        return ((self.mean - 0.5).abs() - self.mean_error - _MEAN_SLACK).clamp(min=0)

    @property
    def is_out_of_range(self) -> bool:
        """Whether a channel is darker than black or brighter than white."""
        return bool((self._off_centre > 0.5).any())

    @property
    def is_too_wide(self) -> bool:
        """Whether they vary more than any images with their mean can (Bhatia and Davis 2000)."""
        largest_variance = float((0.25 - self._off_centre.square()).mean())
        return (self.least_spread / _SPREAD_SLACK) ** 2 > largest_variance

    @property
    def is_too_faint(self) -> bool:
        return self.spread < _LEAST_SPREAD

    @property
    def are_possible(self) -> bool:
        return not (self.is_out_of_range or self.is_too_wide or self.is_too_faint)

    @property
    def are_likely(self) -> bool:
        return self.are_possible and self.spread >= _LOW_CONTRAST

    @property
    def are_photographs(self) -> bool:
        """Whether they are known to have the usual brightness, colour and contrast."""
        darkest, brightest = _PHOTOGRAPH_MEANS
        flattest, hardest = _PHOTOGRAPH_SPREADS
        is_mean_known = self.mean_error.max() < _PHOTOGRAPH_TINT
        has_usual_mean = darkest <= self.mean.min() and self.mean.max() <= brightest
        has_usual_tint = self.mean.max() - self.mean.min() <= _PHOTOGRAPH_TINT
        has_usual_spread = flattest <= self.least_spread and self.spread <= hardest
        return bool(is_mean_known and has_usual_mean and has_usual_tint and has_usual_spread)
