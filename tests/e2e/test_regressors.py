"""Whole jobs on trained regressors."""

import pytest
import torch
import yaml

import deepinv
from tests import measuring
from tests.commands import no_exports, summary, train
from tests.measuring import FED, relative_error

QUICK = {**FED, "batch_size": 16, "eval_holdout": 0, "progress": False}


@no_exports()
@pytest.mark.parametrize(("target", "outputs"), [("age", 1), ("pixels", 4), ("centred", 4)])
def test_a_new_student_learns_the_values(target, outputs):
    teacher, (images, _) = measuring.trained(target), measuring.boxes(256)
    student = measuring.untrained(outputs, width=6)
    result = deepinv.distill(teacher, student, images=images, steps=80, jvp_kind="none", **QUICK)
    assert relative_error(result.model, teacher) < 0.3


@no_exports()
@pytest.mark.parametrize("target", ["age", "pixels"])
def test_a_pruned_regressor_keeps_its_values(target):
    model, (images, _) = measuring.trained(target), measuring.boxes(256)
    result = deepinv.prune(model, ratio=0.3, images=images, steps=30, **QUICK)
    assert result.summary["output"] == "regression"
    assert relative_error(result.model, model) < 0.1


def test_a_landmark_file_is_judged_by_its_values(tmp_path):
    model, path = measuring.trained("corners"), tmp_path / "landmarks.onnx"
    torch.onnx.export(model, torch.zeros(1, 3, 16, 16), path, dynamo=False)
    settings = {"weight_bits": 4, "effort": 0.05, "min_fidelity": 99, "progress": False}
    result = deepinv.quantize(path, **FED, **settings)
    real_fidelity = 100 * (1 - relative_error(result.model, model))
    assert result.summary["output"] == "regression"
    assert result.summary["fidelity"] == pytest.approx(real_fidelity, abs=2.5)
    assert result.summary["verdict"] == "fail"


def job_on(target):
    model = ["model=custom", "model.factory=tests.measuring:trained", *measuring.OVERRIDES]
    return [
        "task=invert",
        "task.images=4",
        "task.steps=2",
        *model,
        f"+model.options.target={target}",
    ]


def test_the_plan_gives_its_guess_and_keeps_a_doubt(tmp_path, capsys):
    train(tmp_path / "clear", *job_on("age"))
    assert "for logits. If that is wrong, set model.output" in capsys.readouterr().out
    train(tmp_path / "unclear", *job_on("centred"))
    assert "or set model.output=classification or regression" in capsys.readouterr().out
    saved = yaml.safe_load((tmp_path / "unclear" / "config.yaml").read_text())
    assert "output" not in saved["model"]


def test_a_job_goes_on_with_the_kind_that_it_began_with(tmp_path, capsys):
    """As one does that version 0.4 began, which read every such regressor as a classifier."""
    train(tmp_path, *job_on("pixels"), "model.output=classification")
    (tmp_path / "summary.json").unlink()
    train(tmp_path, *job_on("pixels"))
    assert "Resuming" in capsys.readouterr().out
    assert summary(tmp_path)["output"] == "classification"
