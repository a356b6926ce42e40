"""How much work the quantizer spends. A job starts with little, and goes on only if it must."""

from typing import NamedTuple

from deepinv.compression.least_squares import WIDEST


class Effort(NamedTuple):
    """The budget of one attempt.

    ``views``: the fewest and the most that a layer is fitted on, and the most in a light graph.
    ``range_views``: of each of the two kinds that give the ranges.
    ``probe_views``: the most that a trial of the sensitivity search runs on.
    ``widest``: a convolution with more weights for each output is fitted in separate blocks.
    ``float_share``: of the layers, the most that may stay in float.
    ``slight_error``: the outputs' channel error at which the search ends.
    ``grave_error``: above this error, even a small gain is worth a slower file.
    """

    views: tuple[int, int, int]
    range_views: int
    probe_views: int
    widest: int
    float_share: float
    slight_error: float
    grave_error: float


EFFORTS = {
    "light": Effort((32, 32, 32), 48, 16, 640, 0.15, 0.12, 0.15),
    "full": Effort((64, 128, 512), 64, 32, WIDEST, 0.15, 0.03, 0.08),
    "utmost": Effort((64, 128, 512), 64, 32, WIDEST, 0.5, 0.01, 0.01),
}


def effort_of(name: str, weight_bits: int) -> Effort:
    """4-bit weights depend on their fit, which gets more views."""
    return EFFORTS[name]._replace(views=(256, 512, 512)) if weight_bits == 4 else EFFORTS[name]
