"""The verdict on a compressed model: ``pass``, ``fail``, or ``unverified`` if nothing can tell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from deepinv.errors import setting
from deepinv.evaluation.fidelity import Agreement
from deepinv.evaluation.intervals import Interval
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


def threshold_of(kind: OutputKind, min_fidelity: float | None) -> float:
    """The least fidelity that passes."""
    return kind.passing_fidelity if min_fidelity is None else min_fidelity


def meets_thresholds(
    agreement: Agreement,
    kind: OutputKind,
    min_fidelity: float | None,
    *,
    factor: float = 1.0,
    at_bad_end: bool = False,
) -> bool:
    """Whether the figures, or the bad ends of their intervals, do with ``factor`` times the error.

    A fidelity does not count if the original has found nothing to compare.
    """
    fidelities = [(kind, agreement.fidelity)] if agreement.responds else []
    if kind.also is not None and agreement.also_fidelity is not None:
        fidelities.append((kind.also, agreement.also_fidelity))
    for reading, fidelity in fidelities:
        figure = fidelity.low if at_bad_end else fidelity.value
        if reading.scaled(figure, factor) < threshold_of(reading, min_fidelity):
            return False
    error = agreement.error.high if at_bad_end else agreement.error.value
    return factor * error <= PASSING_ERROR


def _by_error(error: Interval, where: str) -> Verdict:
    text = f"the worst group of output channels is off by {error.text(2)} of its spread on {where}"
    if error.high <= PASSING_ERROR:
        return Verdict("pass", text)
    answer: Literal["fail", "unverified"] = "fail" if error.low > PASSING_ERROR else "unverified"
    return Verdict(answer, f"{text}, and a pass needs at most {PASSING_ERROR:g}")


def _both(first: Verdict, second: Verdict) -> Verdict:
    """The worse of two, or the first of equals."""
    return min(first, second, key=lambda verdict: _WORST_FIRST.index(verdict.answer))


def _by_threshold(
    fidelity: Interval, kind: OutputKind, min_fidelity: float | None, where: str
) -> Verdict:
    threshold = threshold_of(kind, min_fidelity)
    text = f"fidelity is {fidelity.text()} on {where}, and the threshold is {threshold:g}"
    meaning = f"Fidelity is {kind.measure}"
    if fidelity.low >= threshold:
        return Verdict("pass", f"{text}. {meaning}")
    if fidelity.high < threshold:
        return Verdict("fail", f"{text}. {meaning}")
    return Verdict("unverified", f"{text}, which is inside that interval. {meaning}")


def _as_second_kind(verdict: Verdict, also: OutputKind) -> Verdict:
    """It may be the wrong reading, so it can keep a result from passing, but cannot fail it."""
    answer, text = verdict
    if answer == "pass":
        return verdict
    reading = f"the output may be a {also.name}, unless {setting('output')} says what it is"
    return Verdict("unverified", f"{reading}. Then {text}")


def _by_fidelity(
    agreement: Agreement, kind: OutputKind, min_fidelity: float | None, *, fewest: int, source: str
) -> Verdict:
    where = f"{agreement.images:,} {source} {'images' if agreement.images > 1 else 'image'}"
    if not agreement.responds:
        verdict = Verdict("unverified", f"the original finds next to nothing in {where}")
    elif agreement.images < fewest:
        return Verdict("unverified", f"{where} cannot tell, since it takes at least {fewest}")
    else:
        verdict = _by_threshold(agreement.fidelity, kind, min_fidelity, where)
    if kind.also is not None and agreement.also_fidelity is not None:
        second = _by_threshold(agreement.also_fidelity, kind.also, min_fidelity, where)
        verdict = _both(verdict, _as_second_kind(second, kind.also))
    return _both(verdict, _by_error(agreement.error, where))


def _without_data(evidence: Evidence, kind: OutputKind, min_fidelity: float | None) -> Verdict:
    agreement = evidence.held_out
    if agreement is None:
        return Verdict("unverified", f"{setting('eval_holdout')}=0 leaves no images to check on")
    if not evidence.is_new_student:
        return _by_fidelity(
            agreement, kind, min_fidelity, fewest=FEWEST_HELD_OUT, source="held-out synthetic"
        )
    if agreement.images >= FEWEST_HELD_OUT and agreement.error.low > RUINOUS_ERROR:
        return _by_error(agreement.error, "held-out synthetic images")
    return Verdict("unverified", NEW_STUDENT)


def _by_metric(score: float, before: float, tolerance: float) -> Verdict:
    passes = before - score <= abs(before) * 2 * tolerance / 100
    text = f"{setting('eval_metric')} went from {before:.4g} to {score:.4g}"
    return Verdict("pass" if passes else "fail", f"{text}, and may lose {2 * tolerance:g}%")


def _by_accuracy(real: Agreement, loss: Interval, tolerance: float) -> Verdict:
    text = (
        f"accuracy on {real.images:,} real images went from {real.reference_accuracy:.2f} to "
        f"{real.accuracy:.2f}%. It lost {loss.text()} points, and may lose {tolerance:g}"
    )
    by_error = _by_error(real.error, "real images")
    if loss.low > tolerance:
        verdict = Verdict("fail", text)
    elif loss.high > tolerance:
        verdict = Verdict("unverified", f"{text}, which is inside that interval")
    elif by_error.answer == "pass":
        verdict = Verdict("pass", text)
    else:  # it is as accurate as the original, so it does not fail, but it is another model
        verdict = Verdict("unverified", f"{text}, but {by_error.reason}")
    return _both(verdict, _by_error(real.side_error, "real images"))


def _or_weaker(stronger: Verdict, weaker: Verdict, *, looks_good: bool) -> Verdict:
    """Evidence that cannot tell leaves it to the ``weaker``, if that is on the same side."""
    agrees = weaker.answer == ("pass" if looks_good else "fail")
    return weaker if stronger.answer == "unverified" and agrees else stronger


def decide(
    evidence: Evidence, kind: OutputKind, *, tolerance: float, min_fidelity: float | None = None
) -> Verdict:
    """By the best evidence that can tell: a score, then real images, then held-out ones.

    Accuracy may lose ``tolerance`` points, and the user's own score twice as many percent.
    ``min_fidelity`` replaces the kind's threshold, and must be met beside a score too.
    """
    if evidence.layer_bits is not None and set(evidence.layer_bits.values()) <= {_FLOAT_BITS}:
        return Verdict("fail", "nothing was quantized, since every layer is too sensitive")
    verdict = _without_data(evidence, kind, min_fidelity)
    real = evidence.real
    if real is None:
        return verdict

    measured = _by_fidelity(real, kind, min_fidelity, fewest=kind.fewest_images, source="real")
    verdict = _or_weaker(measured, verdict, looks_good=meets_thresholds(real, kind, min_fidelity))

    loss = real.accuracy_loss
    if evidence.metric is not None:
        scored = _by_metric(*evidence.metric, tolerance)
    elif loss is not None and evidence.trusts_labels and real.images >= kind.fewest_images:
        scored = _by_accuracy(real, loss, tolerance)
        scored = _or_weaker(scored, verdict, looks_good=loss.value <= tolerance)
    else:
        return verdict
    return scored if min_fidelity is None else _both(scored, verdict)
