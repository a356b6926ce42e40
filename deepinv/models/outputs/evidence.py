"""Whether a bare row of numbers holds logits or measured values, judged by how it behaves.

Only outputs are needed, so every runtime gives the same answer. The limits were set on 40 trained
classifiers and regressors. Where no rule applies the answer is "unclear", which is the safe one.
"""

import math
from typing import Literal, NamedTuple

from torch import Tensor

_LOGIT_SPREAD = 0.5  # a classifier's logits vary by more nats. One of 30% accuracy had 0.58
_SMALL_SPREAD = 0.25  # values in a unit range vary by less. The regressors had up to 0.14
_LOW_LEVEL = -1.5  # Adam and one-against-all losses drove the mean logit to between -2 and -9
_FAR_LEVEL = 20.0  # a sigmoid has long saturated here, so no loss drives all logits further
_CLEAR_LEVEL = 2.0  # a new layer's mean output stays below this, and so does a softmax's
_LEAST_LEVEL = 0.1  # a mean output below this says nothing by its sign
_FREE_SUM = 0.7  # the sum of independent outputs varies by 1. The regressors had 0.96 or more
_STILL = 10.0  # random weights give offsets of more spreads. In a unit range, trained ones gave 7
_MOSTLY = 0.9  # a landmark model has a few angles beside its coordinates
_DECIDED = 2.0  # a label with a logit beyond this has a probability below 12% or above 88%


class Finding(NamedTuple):
    """What the numbers are, and the ``reason`` in a few words for the plan."""

    reading: Literal["logits", "values", "unclear"]
    reason: str


class _Behaviour(NamedTuple):
    """How a row of ``width`` outputs vary over some images.

    ``level`` is the mean of them all. ``spread`` is how much they vary against each other, and
    ``offsets`` how far their means lie apart. ``sum_spread`` is how much their sum varies, as a
    share of what it would if they were independent.
    """

    width: int
    level: float
    spread: float
    offsets: float
    sum_spread: float
    is_positive: bool
    has_several_winners: bool

    @classmethod
    def of(cls, values: Tensor) -> "_Behaviour":
        width, levels = values.shape[1], values.mean(1)
        centred = values - levels[:, None] if width > 1 else values
        spread = (centred.var(0).sum() / max(width - 1, 1)).sqrt()
        return cls(
            width=width,
            level=float(levels.mean()),
            spread=float(spread),
            offsets=float(centred.mean(0).square().mean().sqrt()),
            sum_spread=float(math.sqrt(width) * levels.std() / spread),
            is_positive=bool((values > 0).double().mean() >= _MOSTLY),
            has_several_winners=len(values.argmax(1).unique()) > 1,
        )


def _sign_of_logits(outputs: _Behaviour) -> str | None:
    if outputs.width == 1 or outputs.spread < _LOGIT_SPREAD:
        return None
    # A softmax gives the sum of its logits no gradient, so only their differences grow. A few
    # measured values may oppose each other by chance, so their sum must be stiller.
    is_sum_still = outputs.sum_spread < min(_FREE_SUM, math.sqrt(outputs.width) / 4)
    if is_sum_still and abs(outputs.level) < max(outputs.spread, _CLEAR_LEVEL):
        return "its outputs compete as a softmax's logits do"
    if -_FAR_LEVEL < outputs.level < _LOW_LEVEL and outputs.has_several_winners:
        return "its outputs are low, and take turns to lead, as logits do"
    return None


def _sign_of_values(outputs: _Behaviour) -> str | None:
    level, spread = outputs.level, outputs.spread
    if abs(level) > max(_FAR_LEVEL, 3 * spread):
        return f"its outputs lie around {level:.0f}, which is too far from 0 for logits"
    if outputs.sum_spread < _FREE_SUM:
        return None
    # The two or three outputs of a classifier's new head may well be small and positive.
    may_be_chance = outputs.width in (2, 3)
    is_in_unit_range = outputs.is_positive and _LEAST_LEVEL < level < 1 and spread < _SMALL_SPREAD
    if is_in_unit_range and level < _STILL * spread and not may_be_chance:
        return "its outputs are positive, and vary too little for logits"
    # Logits are positive too after a last ReLU, as in SqueezeNet, but many and in no fixed order.
    may_be_rectified = outputs.width >= 10 and outputs.offsets < 2 * spread
    if outputs.width > 1 and level > max(_CLEAR_LEVEL, 2 * spread) and not may_be_rectified:
        return "its outputs lie well above 0"
    return None


def of_bare_outputs(values: Tensor, *, is_trained: bool) -> Finding:
    """From the ``values`` of varied images, as (images, outputs). Random weights prove nothing."""
    varying = values[:, values.std(0) > 0]  # which leaves out a class that is masked
    if is_trained and varying.shape[1] > 0:
        outputs = _Behaviour.of(varying.double())
        if reason := _sign_of_logits(outputs):
            return Finding("logits", reason)
        if reason := _sign_of_values(outputs):
            return Finding("values", reason)
    return Finding("unclear", "its outputs may be logits or measured values")


def of_sigmoid_inputs(logits: Tensor) -> Finding:
    """A last sigmoid may give probabilities, or keep coordinates between 0 and 1."""
    if logits.abs().median() > _DECIDED:
        return Finding("logits", "its last sigmoid is mostly near 0 or 1")
    return Finding("unclear", "its last sigmoid may give probabilities or measured values")
