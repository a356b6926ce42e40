"""Semantic segmenters, and models that give a mask."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.head import last_activation, two_sided
from deepinv.models.outputs.kind import Shown
from deepinv.models.outputs.structure import is_alone, main_tensor
from deepinv.modules.channels import upcast


def _centre(output: Tensor) -> Tensor:
    rows, columns = (slice(side // 3, side - side // 3) for side in output.shape[2:])
    return upcast(two_sided(output[:, :, rows, columns]))


def _is_map(sides: Sequence[int], images: Tensor) -> bool:
    """The maps of a detector's head are coarser than a quarter of the image."""
    return all(4 * side >= full >= side for side, full in zip(sides, images.shape[2:], strict=True))


def _is_channels_last(x: Tensor, images: Tensor) -> bool:
    """Whether the middle axes fit the image's shape better than the last two."""
    height, width = images.shape[2:]
    skews = [abs(math.log(x.shape[k] * width / (x.shape[k + 1] * height))) for k in (1, 2)]
    return skews[0] < skews[1] and _is_map(x.shape[1:3], images)


class Segmentation(Classification):
    """Logits for each pixel, or one for a mask.

    Fidelity is the intersection over union of the masks, without the commonest class.
    """

    name = "segmentation"
    passing_fidelity = 88.0
    precedence = 1
    measure = "the overlap of the masks, in percent"
    is_channels_last = False
    fewest_images = 8
    harshness = 2.0
    has_choices = False  # one image has so many pixels that their flips can be counted
    is_classifier = False
    is_spatial = True
    tensor_names = ("logits", "out")

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """A map of one or three channels may as well be a depth or a picture, so it needs more."""
        is_named = isinstance(output, dict) and not output.keys().isdisjoint(cls.tensor_names)
        x = main_tensor(output, cls.tensor_names) if is_alone(output) or is_named else None
        if x is None or x.ndim != 4 or not x.is_floating_point():
            return False
        x = x.movedim(3, 1) if _is_channels_last(x, images) else x
        is_mask = x.shape[1] == 1 and x.median() < -1
        is_clear = is_named or is_mask or x.shape[1] not in (1, 3) or last_activation(x)
        return bool(is_clear) and _is_map(x.shape[2:], images)

    def adapt(self, output: Tensor, images: Tensor) -> None:
        self.is_channels_last = output.ndim == 4 and _is_channels_last(output, images)

    def shaped(self, output: Tensor) -> Tensor:
        output = output[:, None] if output.ndim == 3 else output
        if output.ndim != 4:
            raise UserError(
                f"its output has shape {tuple(output.shape)}, not (images, classes, height, width)"
            )
        return output.movedim(3, 1) if self.is_channels_last else output

    def scores(self, output: Tensor) -> Tensor:
        return _centre(output).mean((2, 3))

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        """The class is asked of the middle third, and the rest is free."""
        pixels = _centre(output).flatten(2).mT
        each = labels.repeat_interleave(pixels.shape[1])
        return super().target_loss(pixels.flatten(0, 1), each, margin).view(len(labels), -1).mean(1)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """For each class: the pixels that get it from both models, from either, and originally."""
        given, expected = (two_sided(y).max(1).indices.flatten(1) for y in (output, reference))
        empty = given.new_zeros(len(given), max(2, output.shape[1]))
        both = empty.scatter_add(1, given, (given == expected).long())
        given_areas = empty.scatter_add(1, given, torch.ones_like(given))
        expected_areas = empty.scatter_add(1, expected, torch.ones_like(expected))
        return torch.stack((both, given_areas + expected_areas - both, expected_areas), 2)

    def fidelity(self, counts: Tensor) -> Tensor:
        commonest = counts[..., 2:].argmax(-2, keepdim=True)
        return super().fidelity(counts.sum(-2) - counts.take_along_dim(commonest, -2)[..., 0, :])

    def shown(self, output: Tensor) -> Shown:
        return Shown(mask=two_sided(output[None])[0].argmax(0))
