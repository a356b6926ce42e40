"""Pass or fail: whether a compressed model can be trusted, by the best evidence that there is."""

from dataclasses import dataclass
from typing import NamedTuple

from deepinv.errors import setting
from deepinv.evaluation.fidelity import Agreement


class Verdict(NamedTuple):
    """Pass or fail, and the reason in words."""

    passed: bool
    reason: str


@dataclass(frozen=True)
class Evidence:
    """What is known of a compressed model.

    ``fidelity`` is estimated from held-back synthetic images, and ``doubt`` says why those cannot
    vouch for it. ``metric`` is the user's own score of the model and of its original.
    """

    fidelity: float | None
    doubt: str | None
    real: Agreement | None
    metric: tuple[float, float] | None

    @property
    def best_fidelity(self) -> float | None:
        return self.fidelity if self.real is None else self.real.fidelity


def decide(
    evidence: Evidence, *, tolerance: float, passing_fidelity: float, min_fidelity: float | None
) -> Verdict:
    """Real scores overrule the estimate.

    Accuracy may lose ``tolerance`` points, and the user's own score twice as many percent.
    """
    real, best = evidence.real, evidence.best_fidelity
    if min_fidelity is not None and best is not None and best < min_fidelity:
        return Verdict(
            False, f"fidelity {best:.1f} is below {setting('min_fidelity')}={min_fidelity:g}"
        )
    if evidence.metric is not None:
        score, reference = evidence.metric
        passed = reference - score <= abs(reference) * 2 * tolerance / 100
        text = f"{setting('eval_metric')} went from {reference:.4g} to {score:.4g}"
        return Verdict(passed, f"{text}, and may lose {2 * tolerance:g}%")
    if real is not None and real.accuracy is not None and real.reference_accuracy is not None:
        change = f"from {real.reference_accuracy:.2f} to {real.accuracy:.2f}%"
        text = f"accuracy on real images went {change}"
        return Verdict(
            real.reference_accuracy - real.accuracy <= tolerance,
            f"{text}, and may lose {tolerance:g} points",
        )
    if real is None and evidence.doubt is not None:
        return Verdict(False, f"nothing vouches for the result, since {evidence.doubt}")
    assert best is not None
    needed = passing_fidelity if min_fidelity is None else min_fidelity
    source = "held-back synthetic images" if real is None else "real images"
    return Verdict(best >= needed, f"fidelity is {best:.1f} on {source}, and {needed:g} passes")
