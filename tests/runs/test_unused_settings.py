"""A setting that a job does not use is named, and one that it uses is not."""

import pytest

from deepinv.jobs.networks import keys_of
from deepinv.jobs.unused import unused_warnings
from deepinv.runs.run import named_as_typed
from tests.commands import composed, request_of, resolved


def warnings_of(command):
    request = request_of(*command.split())
    with named_as_typed(composed(*command.split())), keys_of("model"):
        return unused_warnings(request, *resolved(request))


@pytest.mark.parametrize(
    ("used", "unused", "reason"),
    [
        ("task=quantize controls=true", "verifier=fashion", "task=quantize"),
        ("task=invert verifier=fashion", "jvp.weight=0.5 controls=true", "task=invert"),
        ("task=invert", "student=pruned student.ratio=0.5", "task=invert"),
        ("task=calibrate", "eval.data=photos", "task=calibrate"),
        ("task=ntk student=fashion", "prior=fashion statistics.divergence=l2", "task=ntk"),
        ("synthesis=generator", "synthesis.zoom=0.1", "synthesis=generator"),
        ("task=inspect task.data=a", "eval.data=b", "task.data=a"),
        ("task.control=noise", "synthesis.lr=0.5", "task.control=noise"),
        ("student=pruned", "jvp.weight=0.5", "jvp.kind=none"),
        ("model=fashion", "model.factory=b:c", "model=fashion"),
        ("seed=1", "model.trust_pickle=true", "model.weights=null"),
    ],
)
def test_an_unused_setting(used, unused, reason):
    expected = f"{', '.join(unused.split())}: not used with {reason}"
    assert warnings_of(f"{used} {unused}") == [expected]


@pytest.mark.parametrize(
    "command",
    [
        "task=quantize student=pruned student.ratio=0.5",
        "task=invert student.name=teacher student.pretrained=true "
        "synthesis.terms.disagreement.weight=1",
        "task=invert controls=false eval.holdout=0 jvp.kind=none",
    ],
)
def test_no_warning(command):
    assert warnings_of(command) == []
