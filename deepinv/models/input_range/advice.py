"""Choose the preprocessing that fits the inputs which a network remembers, and say why."""

from typing import NamedTuple

from deepinv.errors import setting
from deepinv.models.input_range.conventions import Convention, TrainingImages, usual_conventions
from deepinv.models.input_range.remembered import Remembered

# Inputs that were standardised by their own data set have a mean of 0 and a spread of 1.
# ImageNet's values leave photographs with a spread of 1.19 to 1.27.
_STANDARD_MEAN = 0.1
_STANDARD_SPREADS = (0.9, 1.08)
_BLUE_TINT = 0.03  # the first channel of photographs in RGB is brighter than the last by 0.08


class Advice(NamedTuple):
    """What the first BatchNorm remembers, in words, and the ``convention`` that this settles."""

    text: str
    convention: Convention | None


def is_standardised(remembered: Remembered) -> bool:
    narrowest, widest = _STANDARD_SPREADS
    is_centred = (remembered.mean.abs() + remembered.mean_error).max() < _STANDARD_MEAN
    return bool(is_centred) and narrowest <= remembered.least_spread <= remembered.spread <= widest


def _memory_text(remembered: Remembered) -> str:
    spread = f"a spread of {remembered.spread:.3g}"
    if remembered.mean_error.max() > remembered.spread:
        return f"first BatchNorm remembers inputs with {spread}"
    means = ", ".join(f"{value:.2f}" for value in remembered.mean.tolist())
    return f"first BatchNorm remembers inputs with a mean of [{means}] and {spread}"


def advice_on(remembered: Remembered, *, is_bgr: bool) -> Advice:
    memory = _memory_text(remembered)
    if is_standardised(remembered):
        meaning = "so they were standardised by the mean and std of its own training images"
        return Advice(f"{memory}, {meaning}", None)
    conventions = usual_conventions(len(remembered.mean), is_bgr=is_bgr)
    readings = [TrainingImages(remembered, convention) for convention in conventions]
    likely = [images for images in readings if images.are_likely]
    fitting = likely or [images for images in readings if images.are_possible]
    if not fitting:
        return Advice(f"{memory}, which no usual preprocessing gives", None)
    text = f"{memory}, which fit {', or '.join(images.convention.text for images in fitting)}"
    if len(fitting) > 1 or not fitting[0].are_photographs:
        return Advice(text, None)
    mean = fitting[0].mean
    if len(mean) == 3 and not is_bgr and mean[2] - mean[0] > _BLUE_TINT:
        text += f". The rising means suggest {setting('channel_order')}=bgr"
    return Advice(text, fitting[0].convention)
