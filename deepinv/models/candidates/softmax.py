"""A last softmax that only one of a candidate and its original has."""

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.head import Head

_SUM_TOLERANCE = 0.2  # probabilities that were rounded to 8 bits do not quite sum to 1
_SMALLEST_CHANCE = 1e-30  # as in Head.to_logits
_SMALLEST_HALF = 2**-24  # float16 has nothing between this and 0


def ending_of(y: Tensor, axis: int) -> str | None:
    """``softmax`` or ``log_softmax``, if the values ``y`` came from one along ``axis``."""
    if y.ndim < 2 or y.shape[axis] < 2:
        return None
    if (y >= 0).all() and ((y.sum(axis) - 1).abs() < _SUM_TOLERANCE).all():
        return "softmax"
    if ((y.exp().sum(axis) - 1).abs() < 1e-3).all():
        return "log_softmax"
    return None


def check_not_rounded(probabilities: Tensor) -> None:
    """Refuse ``probabilities`` of which the small ones were rounded to 0.

    Nothing but zeros and ones may as well come from logits that are far too large.
    """
    between = probabilities[(probabilities > 0) & (probabilities < 1)]
    if (probabilities == 0).any() and len(between) and between.min() >= _SMALLEST_HALF:
        raise UserError(
            "it returns probabilities that are rounded, so that the small ones are 0 and no error "
            "can be measured on them. Give the candidate without its last softmax"
        )


def ending_like(head: Head, y: Tensor, ending: str | None, expected: Tensor) -> Tensor:
    """The candidate's ``y``, which has that ``ending``, with the ending of the original's ``head``.

    A softmax forgets the mean of the logits. It is taken from the original's ``expected`` output.
    """
    logits = y.clamp(min=_SMALLEST_CHANCE).log() if ending == "softmax" else y
    if head.ends_in is not None:
        return head.from_logits(logits)
    is_lost = (y < _SMALLEST_CHANCE) & (ending == "softmax")  # its logit is that low or lower
    offsets = (expected - logits).masked_fill(is_lost, torch.nan)
    logits = logits + offsets.nanmean(head.axis, keepdim=True)
    return torch.where(is_lost, logits.minimum(expected), logits)
