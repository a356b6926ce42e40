"""A last softmax or sigmoid that only one of a candidate and its original has."""

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.head import Head

_SUM_TOLERANCE = 0.2  # probabilities that were rounded to 8 bits do not quite sum to 1
_RANGE_TOLERANCE = 0.01  # nor do they quite stay between 0 and 1
_SMALLEST_CHANCE = 1e-30  # as in Head.to_logits
_SMALLEST_HALF = 2**-24  # float16 has nothing between this and 0


def _are_chances(y: Tensor) -> bool:
    return bool(((y >= -_RANGE_TOLERANCE) & (y <= 1 + _RANGE_TOLERANCE)).all())


def _check_not_rounded(probabilities: Tensor) -> None:
    """Nothing but zeros and ones may as well come from logits that are far too large."""
    between = probabilities[(probabilities > 0) & (probabilities < 1)]
    if (probabilities == 0).any() and len(between) and between.min() >= _SMALLEST_HALF:
        raise UserError(
            "it returns probabilities that are rounded, so that the small ones are 0 and no error "
            "can be measured on them. Give the candidate without its last softmax"
        )


def ending_of(y: Tensor, head: Head, expected: Tensor) -> str | None:
    """The last activation of the candidate's ``y``, or a refusal if it cannot be allowed for.

    The original's ``head`` gave ``expected``, which are logits or come from an activation.
    """
    if not y.isfinite().all():  # nothing can be told, and it will fail
        return head.ends_in
    if head.ends_in == "sigmoid":
        return "sigmoid" if _are_chances(y) else None
    has_classes = y.ndim > 1 and y.shape[head.axis] > 1
    if has_classes and _are_chances(y) and ((y.sum(head.axis) - 1).abs() < _SUM_TOLERANCE).all():
        _check_not_rounded(y)
        return "softmax"
    if has_classes and (y.logsumexp(head.axis).abs() < 1e-3).all():
        return "log_softmax"
    if _are_chances(y) and y.max() - y.min() > 0.5 and not _are_chances(expected):
        raise UserError(
            "its outputs are not the original's. They lie between 0 and 1, as after a sigmoid, and "
            f"the original's between {expected.min():.3g} and {expected.max():.3g}"
        )
    return None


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
