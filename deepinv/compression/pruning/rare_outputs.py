"""Find the layers that only rare outputs need, such as the class branch of a detector.

An output is rare if it is a score that is nearly always low. Synthetic images raise few such
scores, so the channels that serve the others look idle, and no measure of damage on those images
would show their loss.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.layers import TracedLayer
from deepinv.execution.precision import exact_fp32
from deepinv.modules.outputs import tensors_of
from deepinv.modules.watching import watching_products

_LOW_SCORE = 0.1  # a probability under this is low, as in the channel error's test for scores
_ROUNDING = 1e-6  # the relative change of a float32 value that may be mere rounding
_MAX_UNMOVED_SHARE = 0.002  # of an output's values, which may stay though a layer feeds them


def _float_outputs(model: nn.Module, image: Tensor) -> list[Tensor]:
    outputs = tensors_of(model(image.clone()))
    return [output for output in outputs if output.is_floating_point()]


def _differs(output: Tensor, reference: Tensor) -> Tensor:
    """A mask of the values of ``reference`` that are different in ``output``."""
    if output.shape != reference.shape:
        return torch.ones_like(reference, dtype=torch.bool)
    return ~torch.isclose(output, reference, rtol=_ROUNDING, atol=0)


def _is_low_score(output: Tensor) -> Tensor:
    """For each value, whether it is low as a probability, or as a logit."""
    is_low = ((output > 0) & (output < _LOW_SCORE)) | (output.sigmoid() < _LOW_SCORE)
    if output.ndim < 3:
        return is_low
    # The logits of a softmax have no level of their own. They are low beside a background class
    # that wins nearly everywhere. The classes lie along the first axis or the last.
    for axis in (1, -1):
        probabilities = output.softmax(axis)
        mean_by_class = probabilities.movedim(axis, 0).flatten(1).mean(1)
        if mean_by_class.max() > 1 - _LOW_SCORE:
            is_low |= probabilities < _LOW_SCORE
    return is_low


class _Output:
    """One output tensor for an image. ``other`` is the same tensor for another image."""

    def __init__(self, values: Tensor, other: Tensor) -> None:
        self._values = values
        self._is_low = _is_low_score(values)
        is_clamped = (values == 0) | (values == 1)
        self._can_move = _differs(other, values) & ~is_clamped

    def moves_wholly(self, disturbed: Tensor) -> bool:
        """Whether nearly every value that depends on the image is different in ``disturbed``."""
        stays = self._can_move & ~_differs(disturbed, self._values)
        return bool(stays.sum() <= _MAX_UNMOVED_SHARE * self._can_move.sum())

    def moves_mostly_low_scores(self, disturbed: Tensor) -> bool:
        """Whether most of the values that are different in ``disturbed`` were low scores."""
        moves = _differs(disturbed, self._values)
        return bool((moves & self._is_low).sum() > moves.sum() / 2)


def _negate(_name: str, _x: Tensor, output: Tensor) -> Tensor:
    return -output


@torch.no_grad()
@exact_fp32()
def layers_of_rare_outputs(
    model: nn.Module, layers: Mapping[str, TracedLayer], images: Tensor
) -> list[str]:
    """The ``layers`` that feed only a part of the outputs, with rare ones in that part.

    Which outputs a layer feeds is found by negating its result. The search runs from the last layer
    back to the trunk, which feeds them all. It needs two different ``images``.
    """
    image, other_image = images[:1], images[1:2]
    pairs = zip(_float_outputs(model, image), _float_outputs(model, other_image), strict=True)
    outputs = [_Output(values, other) for values, other in pairs]
    found = []
    for name in reversed(list(layers)):
        with watching_products({name: layers[name].module}, _negate):
            disturbed = list(zip(outputs, _float_outputs(model, image), strict=True))
        if all(output.moves_wholly(values) for output, values in disturbed):
            break
        if any(output.moves_mostly_low_scores(values) for output, values in disturbed):
            found.append(name)
    return found
