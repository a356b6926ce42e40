"""The Python functions have the command line's defaults, and name their own arguments."""

import ast

import pytest
import torch

import deepinv
from deepinv.jobs.arguments import resolve_arguments
from deepinv.options import DistillRequest, InversionRequest, Settings, QuantizeOptions
from tests import reference
from tests.commands import ROOT, composed

FED = {"input_size": (2, 6, 6), "mean": 0.5, "std": 0.25}


@pytest.mark.parametrize(
    ("schema", "task", "student", "keywords", "overrides"),
    [
        (InversionRequest, "invert", None, {}, ""),
        (QuantizeOptions, "quantize", None, {}, ""),
        (QuantizeOptions, "quantize", "pruned", {}, "student=pruned"),
        (
            QuantizeOptions,
            "quantize",
            "pruned",
            {"synthesis": "pixels"},
            "student=pruned synthesis=pixels",
        ),
        (DistillRequest, "distill", None, {}, ""),
        (DistillRequest, "distill", "pruned", {}, "student=pruned"),
        (
            DistillRequest,
            "distill",
            None,
            {"synthesis": "calibration", "synthesis_lr": 0.5, "jvp": {"every": 2}, "mix": 0.1},
            "synthesis=calibration synthesis.lr=0.5 jvp.every=2 task.mix=0.1",
        ),
    ],
)
def test_keywords_resolve_as_overrides_do(schema, task, student, keywords, overrides):
    arguments = resolve_arguments(schema, task, keywords, student)
    config = composed(f"task={task}", *overrides.split())
    assert arguments.task.model_dump() == config.task.model_dump(exclude={"name"})
    assert arguments.options.model_dump() == config.model_dump(include=set(Settings.model_fields))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, (64, 32)),
        ({"weight_bits": 4}, (128, 96)),
        ({"weight_bits": 4, "steps": 5}, (128, 5)),
        ({"weight_bits": 4, "images": 7}, (7, 96)),
    ],
)
def test_four_bit_weights_get_more_synthesis_unless_it_is_given(keywords, expected):
    overrides = [f"task.{key}={value}" for key, value in keywords.items()]
    for task in (
        resolve_arguments(QuantizeOptions, "quantize", keywords).task,
        composed("task=quantize", *overrides).task,
    ):
        assert (task.images, task.steps) == expected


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


def test_only_the_application_spells_a_key_of_the_command_line():
    keys = {
        f"{k}.{key}"
        for task in ("distill", "quantize")
        for k, v in composed(f"task={task}").model_dump().items()
        if isinstance(v, dict)
        for key in v
    }
    for path in (ROOT / "deepinv").rglob("*.py"):
        if {"cli", "runs"}.isdisjoint(path.relative_to(ROOT).parts):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    words = {word.partition("=")[0].rstrip(".,:") for word in node.value.split()}
                    assert not words & keys, path
