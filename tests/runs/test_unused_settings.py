"""A setting that a job does not use is named, and one that it uses is not."""

import pytest

from deepinv.jobs.unused import unused_warnings
from tests.commands import request_of, resolved


def warnings_of(command):
    request = request_of(*command.split())
    return unused_warnings(request, *resolved(request))


@pytest.mark.parametrize(
    ("used", "unused", "reason"),
    [
        ("task=quantize controls=true", "verifier=fashion", "task=quantize"),
        ("task=invert verifier=fashion", "controls=true jvp.weight=1", "task=invert"),
        ("task=invert", "student=pruned student.ratio=0.5", "task=invert"),
        ("task=calibrate", "eval.data=photos", "task=calibrate"),
        ("task=ntk student=fashion", "statistics.divergence=l2 prior=fashion", "task=ntk"),
        ("task=inspect task.data=a", "eval.data=b", "task.data=a"),
        ("task.control=noise", "synthesis.lr=1", "task.control=noise"),
        ("student=pruned", "jvp.weight=1", "jvp.kind=none"),
        ("model=timm model.name=a", "model.factory=b:c", "model=timm"),
        ("seed=1", "model.weights_key=ema", "model.weights=null"),
    ],
)
def test_an_unused_setting(used, unused, reason):
    expected = f"{', '.join(unused.split())}: not used with {reason}"
    assert warnings_of(f"{used} {unused}") == [expected]


@pytest.mark.parametrize(
    "command",
    [
        "task=quantize student=pruned student.ratio=0.5",
        "task=invert student.weights=a synthesis.terms.disagreement.weight=1",
        "task=invert controls=false eval.holdout=0 jvp.kind=none",
    ],
)
def test_no_warning(command):
    assert warnings_of(command) == []
