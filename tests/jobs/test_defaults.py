"""The Python functions have the command line's defaults, and name their own arguments."""

import ast

import pytest
import torch

import deepinv
from deepinv.jobs.settings import task_names
from deepinv.options import ROLES
from tests import reference
from tests.commands import ROOT, composed, no_exports, planned

FED = {"input_size": (2, 6, 6), "mean": 0.5, "std": 0.25}


@pytest.mark.parametrize(
    ("task", "keywords", "overrides"),
    [
        ("invert", {}, ""),
        ("quantize", {}, ""),
        ("quantize", {"ratio": 0.3}, "student=pruned"),
        ("quantize", {"ratio": 0.3, "synthesis": "pixels"}, "student=pruned synthesis=pixels"),
        ("distill", {}, ""),
        ("prune", {}, ""),
        (
            "distill",
            {"synthesis": "calibration", "synthesis_lr": 0.5, "jvp": {"every": 2}, "mix": 0.1},
            "synthesis=calibration synthesis.lr=0.5 jvp.every=2 task.mix=0.1",
        ),
    ],
)
def test_keywords_resolve_as_overrides_do(task, keywords, overrides):
    plan = planned(f"task={task}", "dry_run=true", *overrides.split())
    with no_exports():
        assert deepinv.run(task, dry_run=True, **keywords).plan == plan.given("json")


def test_four_bit_weights_get_more_synthesis_unless_it_is_given():
    eight, four = (planned("task=quantize", f"task.weight_bits={bits}").task for bits in (8, 4))
    assert four.images > eight.images and four.steps > eight.steps
    brief = planned("task=quantize", "task.weight_bits=4", "task.steps=5").task
    assert (brief.images, brief.steps) == (four.images, 5)


@pytest.mark.parametrize(
    ("job", "changes", "message"),
    [
        (deepinv.quantize, {"weight_bits": 3}, "^weight_bits=3: .*4 or 8"),
        (deepinv.quantize, {"stepz": 3}, "^stepz=3: no such key"),
        (deepinv.quantize, {"synthesis_steps": 3}, "^synthesis_steps=3 is for the rounds"),
        (deepinv.quantize, {"synthesis": "noise"}, "choose one of .*calibration"),
        (deepinv.quantize, {"mean": None}, "Give mean$"),
        (deepinv.quantize, {"images": torch.rand(4, 2, 5, 5)}, r"shape \(4, 2, 5, 5\)"),
        (deepinv.quantize, {"images": 255 * torch.rand(4, 2, 6, 6)}, r"floats in \[0, 1\]"),
        (deepinv.quantize, {"eval_data": "/no/such"}, "^eval_data: "),
        (deepinv.quantize, {"model": "resnet18"}, "must be a torch.nn.Module, not a str"),
        (deepinv.prune, {"ratio": 30}, "^ratio=30"),
        (deepinv.prune, {"ratio": 0.999}, "^ratio=0.999: at most"),
        (deepinv.prune, {"jvp_kind": "other"}, "^jvp_kind=other"),
        (deepinv.prune, {"images": 0}, "^images=0"),
    ],
)
def test_a_bad_argument_is_named_as_it_was_given(job, changes, message):
    with pytest.raises(ValueError, match=message):
        job(**{"model": reference.network(), **FED, **changes})


def test_only_the_application_spells_a_key_of_the_command_line_in_a_message():
    keys = {
        f"{section}.{key}"
        for task in task_names()
        for section, values in composed(f"task={task}").model_dump(warnings=False).items()
        if isinstance(values, dict) and section not in ROLES[1:]  # Python spells those as dicts too
        for key in values
    }
    keys.remove("task.ratio")  # which a message sets beside student.ratio
    for path in (ROOT / "deepinv").rglob("*.py"):
        if {"cli", "runs"}.isdisjoint(path.relative_to(ROOT).parts):
            for text in messages_in(ast.parse(path.read_text())):
                assert not {word.partition("=")[0].rstrip(".,:") for word in text.split()} & keys, (
                    path
                )


def messages_in(module):
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("UserError", "warn"):
            constants = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
            yield from (text for text in constants if isinstance(text, str))
