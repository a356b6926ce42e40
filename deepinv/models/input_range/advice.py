"""Choose a model's preprocessing where it is left out, and object where its weights rule it out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from deepinv.errors import is_out_of_memory, setting
from deepinv.execution.context import Context
from deepinv.execution.precision import exact_fp32
from deepinv.models.checks import has_learned, is_cheap_to_try
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.conventions import (
    ZERO_TO_ONE,
    Convention,
    TrainingImages,
    usual_conventions,
)
from deepinv.models.input_range.gross_errors import gross_error
from deepinv.models.input_range.inside import Inside, ModuleInside
from deepinv.models.input_range.remembered import NoClosedForm, Remembered, remembered_inputs
from deepinv.modules.copies import frozen

# Inputs that were standardised by their own data set have a mean of 0 and a spread of 1.
# ImageNet's values leave photographs with a spread of 1.19 to 1.27.
_STANDARD_MEAN = 0.1
_STANDARD_SPREADS = (0.9, 1.08)
_FAR_TOO_WIDE = 1.2  # a spread of images from 0 to 1, where black and white give 0.5
_BLACK_AND_WHITE = 0.45  # a spread that takes almost no shade of grey
_VERY_FLAT = 0.075  # photographs from 0 to 1 look like a spread of 0.06 under ImageNet's values
_BLUE_TINT = 0.03  # the first channel of photographs in RGB is brighter than the last by 0.08


class Advice(NamedTuple):
    """What the first BatchNorm remembers, in words, and the ``convention`` that this settles."""

    text: str
    convention: Convention | None


class Objection(NamedTuple):
    """Why a model's preprocessing is in doubt. Only a decisive one stops a job."""

    text: str
    is_decisive: bool


@contextmanager
def _looking_inside(network: nn.Module, context: Context) -> Iterator[None]:
    """A network that fails on a trial input gives no evidence. The job's own checks judge it."""
    try:
        with frozen(context.place(network)), torch.no_grad(), exact_fp32():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def _inside(network: nn.Module, context: Context) -> Inside:
    inside_file = getattr(network, "inside_file", None)  # only an ONNX file has one
    if inside_file is not None:
        return inside_file()
    return ModuleInside(network, context.precision.place)


def _remembered(inside: Inside, size: Sequence[int], tried: Convention) -> Remembered | None:
    low, high = (tried.value_of(brightness).expand(size[0]) for brightness in (0, 1))
    return remembered_inputs(inside, size, low, high)


def _is_standardised(remembered: Remembered) -> bool:
    narrowest, widest = _STANDARD_SPREADS
    is_centred = (remembered.mean.abs() + remembered.mean_error).max() < _STANDARD_MEAN
    return bool(is_centred) and narrowest <= remembered.least_spread <= remembered.spread <= widest


def _memory_text(remembered: Remembered) -> str:
    spread = f"a spread of {remembered.spread:.3g}"
    if remembered.mean_error.max() > remembered.spread:
        return f"first BatchNorm remembers inputs with {spread}"
    means = ", ".join(f"{value:.2f}" for value in remembered.mean.tolist())
    return f"first BatchNorm remembers inputs with a mean of [{means}] and {spread}"


def _advice(remembered: Remembered, *, is_bgr: bool) -> Advice:
    memory = _memory_text(remembered)
    if _is_standardised(remembered):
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


def advice_on(
    network: nn.Module, size: Sequence[int], context: Context, *, is_bgr: bool
) -> Advice | None:
    """For a network whose preprocessing is unknown. ``None`` if it remembers nothing of that."""
    remembered = None
    if is_cheap_to_try(size):
        with _looking_inside(network, context):
            remembered = _remembered(_inside(network, context), size, ZERO_TO_ONE)
    return None if remembered is None else _advice(remembered, is_bgr=is_bgr)


def training_images(model: ImageModel, context: Context) -> TrainingImages | None:
    """What ``model``'s first BatchNorm remembers of them, if anything."""
    remembered, convention = None, Convention.of(model)
    with _looking_inside(model.network, context):
        remembered = _remembered(_inside(model.network, context), model.input_size, convention)
    return None if remembered is None else TrainingImages(remembered, convention)


def _rules_out(images: TrainingImages, remembered: Remembered) -> bool:
    """Whether no images, or only the most unlikely, can have been fed in this way."""
    # From -1 to 1, standardised inputs would be images of half black and half white pixels.
    is_black_and_white = _is_standardised(remembered) and images.spread > _BLACK_AND_WHITE
    is_far_too_wide = images.least_spread > _FAR_TOO_WIDE
    return images.is_out_of_range or images.is_too_faint or is_far_too_wide or is_black_and_white


def _is_worse_than_photographs(images: TrainingImages) -> bool:
    """Whether another convention that fits photographs is enough to rule out that of ``images``."""
    # Flat images are left to have any colour but the very tint that the given means cancel.
    cancels_a_tint = len(set(images.convention.mean)) > 1
    return images.is_too_wide or (cancels_a_tint and images.spread < _VERY_FLAT)


def _objection_of_statistics(model: ImageModel, remembered: Remembered) -> Objection | None:
    images = TrainingImages(remembered, Convention.of(model))
    advice = _advice(remembered, is_bgr=model.is_bgr)
    fits_another = advice.convention is not None and not images.are_likely
    if _rules_out(images, remembered) or (fits_another and _is_worse_than_photographs(images)):
        return Objection(f"its {advice.text}", is_decisive=True)
    # Some models are deployed in a somewhat narrower range than they learned, and work in it.
    if fits_another or images.is_too_wide:
        return Objection(f"its {advice.text}", is_decisive=False)
    return None


def _objection_of_weights(model: ImageModel, inside: Inside) -> Objection | None:
    is_random = isinstance(inside, ModuleInside) and not has_learned(model.network)
    error = None if is_random else gross_error(model, inside)
    if error is None:
        return None
    if error.better.scale == 1:
        conventions = usual_conventions(model.input_size[0], is_bgr=model.is_bgr)
        better = [convention for convention in conventions if convention.scale == 1]
    else:
        better = [error.better]
    text = (
        f"its first layer's output then varies by {error.deviation:.2g}, where about 1 is usual. "
        f"Its weights fit {', or '.join(convention.text for convention in better)}"
    )
    return Objection(text, is_decisive=True)


def objection_to(model: ImageModel, context: Context) -> Objection | None:
    """What ``model``'s weights say against the ``mean``, ``std`` and ``scale`` that it has."""
    objection = None
    with _looking_inside(model.network, context):
        inside = _inside(model.network, context)
        try:
            remembered = _remembered(inside, model.input_size, Convention.of(model))
        except NoClosedForm:
            objection = _objection_of_weights(model, inside)
        else:
            objection = None if remembered is None else _objection_of_statistics(model, remembered)
    if objection is None:
        return None
    return objection._replace(text=f"is fed {model.input_range_text}, but {objection.text}")
