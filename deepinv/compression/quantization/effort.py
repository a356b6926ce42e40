"""How much work the quantizer spends. A job starts with little, and goes on only if it must."""

from typing import NamedTuple

from deepinv.compression.least_squares import WIDEST


class Effort(NamedTuple):
    """The budget of one attempt. A view is one calibration image, augmented or not."""

    min_views: int  # on which the layers of a costly graph are fitted
    max_views: int  # the same for a cheap graph
    max_views_if_wide: int  # the same if a cheap graph has a layer whose width is over max_views
    range_views: int  # the ranges come from this many plain views, and as many augmented ones
    max_trial_views: int  # for one trial of the sensitivity search
    max_block_width: int  # a convolution with more weights for each output is fitted in blocks
    float_share: float  # the largest share of the layers that may stay in float
    restored_share: float  # of the values that integer gates read, the share that may be equalised
    may_undo_gates: bool  # whether a graph with integer gates is searched, which may slow it
    slight_error: float  # the outputs' channel error at which the search ends
    grave_error: float  # above this error, even a small gain is worth a slower file


_LIGHT = Effort(
    min_views=32,
    max_views=32,
    max_views_if_wide=32,
    range_views=48,
    max_trial_views=16,
    max_block_width=640,
    float_share=0.15,
    restored_share=0.55,
    may_undo_gates=False,
    slight_error=0.12,
    grave_error=0.15,
)
_FULL = Effort(
    min_views=64,
    max_views=128,
    max_views_if_wide=512,
    range_views=64,
    max_trial_views=32,
    max_block_width=WIDEST,
    float_share=0.15,
    restored_share=0.55,
    may_undo_gates=False,
    slight_error=0.03,
    grave_error=0.08,
)
_UTMOST = _FULL._replace(
    float_share=0.5, restored_share=1.0, may_undo_gates=True, slight_error=0.01, grave_error=0.01
)
EFFORTS = {"light": _LIGHT, "full": _FULL, "utmost": _UTMOST}


def effort_of(attempt: str, weight_bits: int) -> Effort:
    effort = EFFORTS[attempt]
    if weight_bits == 4:  # 4-bit weights need a better fit, and so more views
        return effort._replace(min_views=256, max_views=512, max_views_if_wide=512)
    return effort
