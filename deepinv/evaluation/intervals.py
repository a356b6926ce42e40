"""A figure with its 90% interval: from a bootstrap, or for a difference of two accuracies."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.execution.rng import RngKey

RESAMPLES = 200  # of the bootstrap
_TAIL = 0.05  # on each side of a 90% interval
_NORMAL_QUANTILE = 1.645  # that leaves such a tail


class Interval(NamedTuple):
    """A measured ``value``, and the range in which the true one lies nine times in ten."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor) -> "Interval":
        """From the measured value, followed by those of a bootstrap."""
        value, ordered = float(values[0]), values[1:].sort().values
        tail = int(_TAIL * RESAMPLES)
        return cls(value, min(value, float(ordered[tail])), max(value, float(ordered[-1 - tail])))

    def text(self, digits: int = 1) -> str:
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def bootstrap_means(sums: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """For each count its mean over the images, followed by its means in the resamples.

    A count has a row for each bucket of images, and ``sums["images"]`` says how many those hold.
    """
    buckets = len(sums["images"])
    draws = RngKey(0).generator().multinomial(buckets, [1 / buckets] * buckets, RESAMPLES)
    weights = torch.cat((torch.ones(1, buckets), torch.from_numpy(draws))).double()
    weights /= (weights @ sums["images"])[:, None]
    return {key: torch.tensordot(weights, counts, 1) for key, counts in sums.items()}


def accuracy_loss(lost: int, gained: int, images: int) -> Interval:
    """The points of accuracy by which a model trails its original on the same ``images``.

    Only the original is right on ``lost`` of them, and only the model on ``gained``. The interval
    is Bonett and Price's (2012) for paired proportions. It adds one image to each count, so that
    a few images on which both agree prove little.
    """
    lost_share, gained_share = (lost + 1) / (images + 2), (gained + 1) / (images + 2)
    centre = lost_share - gained_share
    reach = _NORMAL_QUANTILE * math.sqrt((lost_share + gained_share - centre**2) / (images + 2))
    value = (lost - gained) / images
    low, high = max(-1.0, centre - reach), min(1.0, centre + reach)
    return Interval(100 * value, 100 * min(value, low), 100 * max(value, high))
