"""How much work the quantizer spends. A job starts with little, and goes on only if it must."""

from typing import NamedTuple

from deepinv.compression.least_squares import WIDEST


class Effort(NamedTuple):
    """The budget of one attempt. A view is one calibration image, augmented or not."""

    min_views: int  # on which the layers of a costly graph are fitted
    max_views: int  # the same for a cheap graph
    max_views_if_wide: int  # the same for a cheap graph with layers of more weights than views
    range_views: int  # of each of the two kinds that give the ranges
    max_trial_views: int  # for one trial of the sensitivity search
    widest: int  # a convolution with more weights for each output is fitted in separate blocks
    float_share: float  # of the layers, the most that may stay in float
    slight_error: float  # the outputs' channel error at which the search ends
    grave_error: float  # above this error, even a small gain is worth a slower file


_LIGHT = Effort(
    min_views=32,
    max_views=32,
    max_views_if_wide=32,
    range_views=48,
    max_trial_views=16,
    widest=640,
    float_share=0.15,
    slight_error=0.12,
    grave_error=0.15,
)
_FULL = Effort(
    min_views=64,
    max_views=128,
    max_views_if_wide=512,
    range_views=64,
    max_trial_views=32,
    widest=WIDEST,
    float_share=0.15,
    slight_error=0.03,
    grave_error=0.08,
)
_UTMOST = _FULL._replace(float_share=0.5, slight_error=0.01, grave_error=0.01)
EFFORTS = {"light": _LIGHT, "full": _FULL, "utmost": _UTMOST}


def effort_of(attempt: str, weight_bits: int) -> Effort:
    effort = EFFORTS[attempt]
    if weight_bits == 4:  # such weights depend on their fit
        return effort._replace(min_views=256, max_views=512, max_views_if_wide=512)
    return effort
