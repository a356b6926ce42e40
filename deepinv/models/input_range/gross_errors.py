"""Notice inputs that are off by a factor of 255, in a network whose statistics say nothing.

A layer's *deviation* is how much its output differs between images. With BatchNorm folded into
it, that is about 1. But a network that learned on pixels without any normalisation has large
deviations too. So a range is wrong only if the network is at ease, up to its answers, in the other.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.conventions import ZERO_TO_255, ZERO_TO_ONE, Convention
from deepinv.models.input_range.inside import Inside, TrialFailed, as_trial
from deepinv.models.trial_images import block_images

_IMAGES = 4
_PIXEL_WIDTH = 200  # a range this wide is one of bytes
# Thirteen trained models had first deviations of 0.07 to 3. Off by 255, they had under 0.003 or
# over 9.
_FIRST_DEVIATIONS = (0.02, 8.0)
_LAST_DEVIATIONS = (0.1, 8.0)  # those models had 0.13 to 5
_DEEP = 20  # layers. Few networks with more have learned without any normalisation
_LEAST_GAIN = 2.5  # ReLU6 passes on more of a factor of 255, and a normalisation of each image less


class GrossError(NamedTuple):
    """The first layer's ``deviation`` in the given range, and the convention of a better one."""

    deviation: float
    better: Convention


def _deviation(outputs: Tensor) -> float:
    return float(outputs.var(0).mean().sqrt())


def _is_between(deviation: Tensor, limits: tuple[float, float]) -> bool:
    return limits[0] <= float(deviation) <= limits[1]


def _mends_the_answers(as_given: Tensor, as_other: Tensor) -> bool:
    """Whether the last deviation is unusual, and at least twice as near to 1 in the other range."""
    is_nearer = as_other[-1].log().abs() + math.log(2) < as_given[-1].log().abs()
    return bool(is_nearer) and not _is_between(as_given[-1], _LAST_DEVIATIONS)


def _saturates(as_given: Tensor, as_other: Tensor) -> bool:
    """Whether a deep network passes the factor on, although its last deviation hides that."""
    if min(len(as_given), len(as_other)) < _DEEP:
        return False
    gain = (as_given[1:4] / as_other[1:4]).median()
    answers_in_other = _is_between(as_other[-1], _LAST_DEVIATIONS)
    return bool(gain > _LEAST_GAIN) and answers_in_other


def _layer_deviations(inside: Inside, inputs: Tensor) -> list[float]:
    by_image = [inside.layer_outputs(image) for image in inputs.split(1)]
    shapes = {tuple(output.shape for output in outputs) for outputs in by_image}
    if len(shapes) > 1:
        raise TrialFailed("its layers or their sizes depend on the image")
    return [_deviation(torch.stack(outputs)) for outputs in zip(*by_image, strict=True)]


def gross_error(model: ImageModel, inside: Inside, *, has_affine_stem: bool) -> GrossError | None:
    """If it ``has_affine_stem``, the first deviation is taken as if its BatchNorm were folded.

    Even a short training on bytes leaves running variances that allow for them.
    """
    if model.kind.name == "image":  # its answers are rightly as large as its inputs
        return None
    given, images = Convention.of(model), block_images(model.input_size)[:_IMAGES]
    stem = inside.stem(given.normalise(images[:1])) if has_affine_stem else None

    def deviations(convention: Convention) -> Tensor:
        """Of each layer. The last of a classifier is that of its logits, which may be pooled."""
        inputs = convention.normalise(images)
        values = _layer_deviations(inside, inputs)
        if values and stem is not None:
            values[0] = float(_deviation(stem.run(inputs)) / stem.var.mean().sqrt())
        if values and model.kind.is_classifier:
            with as_trial():
                logits = model.outputs.read(model.network(inputs.to(model.mean)))
            values[-1] = _deviation(logits[:, model.unmasked_classes])
        return torch.tensor(values)

    as_given = deviations(given)
    if len(as_given) == 0 or _is_between(as_given[0], _FIRST_DEVIATIONS):
        return None
    other = ZERO_TO_ONE if given.width.min() > _PIXEL_WIDTH else ZERO_TO_255
    as_other = deviations(other)
    is_better = _mends_the_answers(as_given, as_other) or _saturates(as_given, as_other)
    if is_better and _is_between(as_other[0], _FIRST_DEVIATIONS):
        return GrossError(float(as_given[0]), other)
    return None
