"""The verdict on a compressed model: ``pass``, ``fail``, or ``unverified`` if nothing can tell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from deepinv.errors import setting
from deepinv.evaluation.fidelity import Agreement, Interval
from deepinv.models.outputs.kind import OutputKind

PASSING_ERROR = 0.5  # the largest channel error that passes, whatever an output is taken to mean
RUINOUS_ERROR = 0.85  # the channel error at which a new student fails on synthetic images
FEWEST_HELD_OUT = 8  # with fewer, a bootstrap gives no interval to trust
_FLOAT_BITS = 32
_WORST_FIRST = ("fail", "unverified", "pass")
NEW_STUDENT = (
    "a new student differs from its teacher far more on synthetic images than on real ones"
)


class Verdict(NamedTuple):
    """The answer, and the reason in words."""

    answer: Literal["pass", "fail", "unverified"]
    reason: str


@dataclass(frozen=True)
class Evidence:
    """What is known of a compressed model.

    ``metric`` is the user's own score of the model and of its original. ``trusts_labels`` says
    whether the accuracy on ``real`` images may decide. A quantized model has
    ``layer_bits``, the width of each layer's weights.
    """

    held_out: Agreement | None = None
    real: Agreement | None = None
    metric: tuple[float, float] | None = None
    trusts_labels: bool = False
    is_new_student: bool = False
    layer_bits: Mapping[str, int] | None = None


def _by_error(error: Interval, where: str) -> Verdict:
    text = f"the worst group of output channels is off by {error.text(2)} of its spread on {where}"
    if error.high <= PASSING_ERROR:
        return Verdict("pass", text)
    answer: Literal["fail", "unverified"] = "fail" if error.low > PASSING_ERROR else "unverified"
    return Verdict(answer, f"{text}, and a pass needs at most {PASSING_ERROR:g}")


def _both(first: Verdict, second: Verdict) -> Verdict:
    """The worse of two, or the first of equals."""
    return min(first, second, key=lambda verdict: _WORST_FIRST.index(verdict.answer))


def _by_fidelity(agreement: Agreement, threshold: float, fewest: int, source: str) -> Verdict:
    where = f"{agreement.images:,} {source} {'images' if agreement.images > 1 else 'image'}"
    text = f"fidelity is {agreement.fidelity.text()} on {where}, and the threshold is {threshold:g}"
    if not agreement.responds:
        verdict = Verdict("unverified", f"the original finds next to nothing in {where}")
    elif agreement.images < fewest:
        return Verdict("unverified", f"{where} cannot tell, since it takes at least {fewest}")
    elif agreement.fidelity.low >= threshold:
        verdict = Verdict("pass", text)
    elif agreement.fidelity.high < threshold:
        verdict = Verdict("fail", text)
    else:
        verdict = Verdict("unverified", f"{text}, which is inside that interval")
    return _both(verdict, _by_error(agreement.error, where))


def _without_data(evidence: Evidence, threshold: float) -> Verdict:
    agreement = evidence.held_out
    if agreement is None:
        return Verdict("unverified", f"{setting('eval_holdout')}=0 leaves no images to check on")
    if not evidence.is_new_student:
        return _by_fidelity(agreement, threshold, FEWEST_HELD_OUT, "held-out synthetic")
    if agreement.images >= FEWEST_HELD_OUT and agreement.error.low > RUINOUS_ERROR:
        return _by_error(agreement.error, "held-out synthetic images")
    return Verdict("unverified", NEW_STUDENT)


def _by_score(evidence: Evidence, kind: OutputKind, tolerance: float) -> Verdict | None:
    """By the user's own metric, or else by accuracy, if either is known."""
    if evidence.metric is not None:
        score, before = evidence.metric
        passes = before - score <= abs(before) * 2 * tolerance / 100
        text = f"{setting('eval_metric')} went from {before:.4g} to {score:.4g}"
        return Verdict("pass" if passes else "fail", f"{text}, and may lose {2 * tolerance:g}%")
    real = evidence.real
    if real is None or not evidence.trusts_labels or real.images < kind.fewest_images:
        return None
    assert real.accuracy is not None and real.reference_accuracy is not None
    verdict = Verdict(
        "pass" if real.reference_accuracy - real.accuracy <= tolerance else "fail",
        f"accuracy on real images went from {real.reference_accuracy:.2f} to {real.accuracy:.2f}%, "
        f"and may lose {tolerance:g} points",
    )
    return _both(verdict, _by_error(real.side_error, "real images"))


def decide(
    evidence: Evidence, kind: OutputKind, *, tolerance: float, min_fidelity: float | None = None
) -> Verdict:
    """By the best evidence that can tell: a score, then real images, then held-out ones.

    Accuracy may lose ``tolerance`` points, and the user's own score twice as many percent.
    ``min_fidelity`` replaces the kind's threshold, and must be met beside a score too.
    """
    if evidence.layer_bits is not None and set(evidence.layer_bits.values()) <= {_FLOAT_BITS}:
        return Verdict("fail", "nothing was quantized, since every layer is too sensitive")
    threshold = kind.passing_fidelity if min_fidelity is None else min_fidelity
    verdict = _without_data(evidence, threshold)
    if (real := evidence.real) is not None:
        measured = _by_fidelity(real, threshold, kind.fewest_images, "real")
        looks_good = real.fidelity.value >= threshold and real.error.value <= PASSING_ERROR
        # Real images that cannot tell leave it to the estimate, unless their fidelity is on
        # the other side of the threshold.
        if measured.answer != "unverified" or verdict.answer != ("pass" if looks_good else "fail"):
            verdict = measured
    if (scored := _by_score(evidence, kind, tolerance)) is None:
        return verdict
    return scored if min_fidelity is None else _both(scored, verdict)
