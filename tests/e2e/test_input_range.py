"""Jobs on a model that takes -1 to 1, with that preprocessing, another, or none."""

from unittest import mock

import pytest
import yaml

import deepinv
from deepinv.errors import UserError
from tests.commands import summary, train
from tests.remembering import (
    CONVENTIONS,
    SIZE,
    clothes,
    fitted,
    minus_one_to_one,
    onnx_file,
    remembering,
    small,
)

MODEL = ["model=custom", "model.factory=tests.remembering:minus_one_to_one"]
JOB = ["task=invert", "task.images=2", "task.steps=2", *MODEL, "model.input_size=[3,28,28]"]
ZERO_TO_ONE = ["model.mean=[0]", "model.std=[1]"]


def quantizing(path):
    return ["task=quantize", "model=onnx", f"model.weights={path}"]


def test_a_file_with_batchnorm_is_stopped_with_the_values_that_it_remembers(tmp_path, refused):
    path = onnx_file(minus_one_to_one(), tmp_path / "landmarks.onnx", is_folded=False)
    message = (
        r"is fed RGB from 0 to 1, but its first BatchNorm remembers .* a spread of 0\.5.*"
        r"model\.mean=\[0\.5\] model\.std=\[0\.5\].* model\.check_preprocessing=false"
    )
    refused(message, *quantizing(path), *ZERO_TO_ONE)


def test_a_reader_without_statistics_is_stopped_only_at_a_gross_error(tmp_path, refused):
    images, labels = clothes()
    reader = fitted(small(), CONVENTIONS["-1 to 1"].normalise(images), labels, 80)
    path = onnx_file(reader, tmp_path / "plates.onnx", is_folded=True)
    message = r"is fed RGB from 0 to 255, .* model\.mean=\[0\.5\] model\.std=\[0\.5\]"
    refused(message, *quantizing(path), *ZERO_TO_ONE, "model.scale=255")
    result = deepinv.calibrate(path, 2, mean=0, std=1, steps=1, progress=False)
    assert result.images.shape == (2, *SIZE)


def test_values_that_are_left_out_are_printed_and_saved(tmp_path, capsys):
    train(tmp_path, *JOB)
    assert "filled in: its first BatchNorm remembers" in capsys.readouterr().out
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]
    assert (saved["mean"], saved["std"]) == ([0.5], [0.5])


@pytest.mark.parametrize("scale", [None, 255])
def test_filled_in_values_give_the_same_images_as_typed_ones(scale):
    network, job = minus_one_to_one(), {"input_size": SIZE, "steps": 1, "progress": False}
    typed, _ = deepinv.invert(network, 2, mean=0.5, std=0.5, **job)
    assert deepinv.invert(network, 2, scale=scale, **job)[0].equal(typed)


def test_values_that_the_model_does_not_settle_are_asked_for():
    dark = remembering(small(), 0.1 * clothes()[0])
    with pytest.raises(UserError, match=r"Give mean, std\. .* mean of \[0\.03, 0\.03, 0\.03\]"):
        deepinv.quantize(dark, input_size=SIZE)


def test_the_keyword_overrules_the_check():
    job = {"input_size": SIZE, "mean": 0, "std": 1, "steps": 1, "progress": False}
    with pytest.raises(UserError, match=r"set check_preprocessing=false"):
        deepinv.invert(minus_one_to_one(), 2, **job)
    images, _ = deepinv.invert(minus_one_to_one(), 2, **job, check_preprocessing=False)
    assert len(images) == 2


def test_a_librarys_own_values_and_a_model_that_is_to_be_trained_are_not_checked(tmp_path):
    with mock.patch("deepinv.jobs.networks.objection_to", side_effect=AssertionError):
        train(tmp_path, "task=invert", "task.images=2", "task.steps=1")
        fed = ["model.mean=[0]", "model.std=[1]"]
        train(tmp_path / "new", "task=pretrain", "dry_run=true", "task.batch_size=2", *fed)


@pytest.mark.parametrize("is_of_earlier_release", [False, True])
def test_a_job_that_began_without_the_check_resumes(is_of_earlier_release, tmp_path, capsys):
    train(tmp_path, *JOB, *ZERO_TO_ONE, "model.check_preprocessing=false")
    steps = summary(tmp_path)["steps"]
    (tmp_path / "summary.json").unlink()
    if is_of_earlier_release:
        saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
        del saved["model"]["check_preprocessing"]
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
    train(tmp_path, *JOB, *ZERO_TO_ONE)
    assert f"Resuming after step {steps}" in capsys.readouterr().out
