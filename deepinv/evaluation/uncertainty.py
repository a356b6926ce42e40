"""By what factor a model's error on real images may differ from that on held-out synthetic ones."""

import math
from collections.abc import Collection

from deepinv.models.outputs.channels import Channels

_USUAL_FACTOR = 1.12  # measured, on classifiers that were pruned or rounded
_FACTOR_OF_ONE_VALUE = 2.0  # measured, on classifiers of two classes
_CLASSES_IN_DRAWINGS = 32  # about so many of a detector's classes show in the synthetic images
_FACTOR_OF_UNSEEN_CLASSES = 2.0  # allows for the others, which a retrained detector may have lost


def error_uncertainty(
    values_per_image: int, channels: Collection[Channels], *, may_lose_classes: bool
) -> float:
    """It is larger where an image gives very few values, as there is little to average over."""
    factor = max(_USUAL_FACTOR, _FACTOR_OF_ONE_VALUE / math.sqrt(max(1, values_per_image - 1)))
    classes = max((int(tensor.is_score.sum()) for tensor in channels), default=0)
    if may_lose_classes and classes > _CLASSES_IN_DRAWINGS:
        return factor * _FACTOR_OF_UNSEEN_CLASSES
    return factor
