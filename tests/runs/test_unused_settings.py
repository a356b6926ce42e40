"""A setting that a job does not use is named, and one that it uses is not."""

import pytest
import yaml

from deepinv.cli.arguments import typed_settings
from deepinv.defaults import conf_folder
from deepinv.runs.config import Config
from deepinv.runs.config_diff import flat_keys
from deepinv.runs.unused_settings import RULES, unused_settings
from tests.commands import composed


def warnings_of(command):
    return unused_settings(composed(*command.split()), typed_settings(command.split()))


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


@pytest.mark.parametrize("path", sorted(conf_folder().glob("experiment/*")), ids=lambda p: p.stem)
def test_the_experiments_set_only_what_they_use(path):
    given = {key: str(value) for key, value in flat_keys(yaml.safe_load(path.read_text()))}
    assert unused_settings(composed(f"experiment={path.stem}"), given) == []


def test_every_section_has_rules_and_every_rule_a_key():
    assert Config.model_fields.keys() <= RULES.keys()
    jobs = (composed(f"task={name}").model_dump() for name in ("distill", "quantize"))
    keys = [f"{key}." for job in jobs for key, _ in flat_keys(job)]
    for rule in RULES:
        assert rule.endswith(".options") or any(key.startswith(f"{rule}.") for key in keys), rule
