"""Object to a model's preprocessing where its statistics or its weights rule it out."""

from typing import NamedTuple

from deepinv.execution.context import Context
from deepinv.models.checks import has_learned
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.advice import advice_on, is_standardised
from deepinv.models.input_range.conventions import Convention, TrainingImages, usual_conventions
from deepinv.models.input_range.gross_errors import gross_error
from deepinv.models.input_range.inside import ModuleInside, TrialFailed
from deepinv.models.input_range.memory import Memory, looking_inside
from deepinv.models.input_range.remembered import Remembered

_FAR_TOO_WIDE = 1.2  # a spread of images from 0 to 1, where black and white give 0.5
_BLACK_AND_WHITE = 0.45  # a spread that takes almost no shade of grey
_VERY_FLAT = 0.075  # photographs from 0 to 1 look like a spread of 0.06 under ImageNet's values


class Objection(NamedTuple):
    """Why a model's preprocessing is in doubt. Only a decisive one stops a job."""

    text: str
    is_decisive: bool


def _rules_out(images: TrainingImages, remembered: Remembered) -> bool:
    """Whether no images, or only the most unlikely, can have been fed in this way."""
    # From -1 to 1, standardised inputs would be images of half black and half white pixels.
    is_black_and_white = is_standardised(remembered) and images.spread > _BLACK_AND_WHITE
    is_far_too_wide = images.least_spread > _FAR_TOO_WIDE
    return images.is_out_of_range or images.is_too_faint or is_far_too_wide or is_black_and_white


def _is_worse_than_photographs(images: TrainingImages) -> bool:
    """Whether another convention that fits photographs is enough to rule out that of ``images``."""
    # Flat images are left to have any colour but the very tint that the given means cancel.
    cancels_a_tint = len(set(images.convention.mean)) > 1
    return images.is_too_wide or (cancels_a_tint and images.spread < _VERY_FLAT)


def _objection_of_statistics(model: ImageModel, remembered: Remembered) -> Objection | None:
    images = TrainingImages(remembered, Convention.of(model))
    advice = advice_on(remembered, is_bgr=model.is_bgr)
    fits_another = advice.convention is not None and not images.are_likely
    if _rules_out(images, remembered) or (fits_another and _is_worse_than_photographs(images)):
        return Objection(f"its {advice.text}", is_decisive=True)
    # Some models are deployed in a somewhat narrower range than they learned, and work in it.
    if fits_another or images.is_too_wide:
        return Objection(f"its {advice.text}", is_decisive=False)
    return None


def _objection_of_weights(model: ImageModel, memory: Memory, context: Context) -> Objection | None:
    with looking_inside(model.network, context) as inside:
        if isinstance(inside, ModuleInside) and not has_learned(model.network):
            return None
        error = gross_error(model, inside, has_affine_stem=memory.has_affine_stem)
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


def _unchecked(failure: str) -> Objection:
    text = f"that could not be checked, since it fails on a trial input ({failure})"
    return Objection(text, is_decisive=False)


def _objection(model: ImageModel, memory: Memory, context: Context) -> Objection | None:
    if memory.failure is not None:
        return _unchecked(memory.failure)
    if memory.inputs is not None:
        return _objection_of_statistics(model, memory.inputs)
    try:
        return _objection_of_weights(model, memory, context)
    except TrialFailed as error:
        return _unchecked(str(error))


def objection_to(model: ImageModel, memory: Memory, context: Context) -> Objection | None:
    """What speaks against the ``mean``, ``std`` and ``scale`` that ``model`` has."""
    objection = _objection(model, memory, context)
    if objection is None:
        return None
    return objection._replace(text=f"is fed {model.input_range_text}, but {objection.text}")
