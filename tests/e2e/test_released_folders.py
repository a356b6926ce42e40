"""Run folders that released versions began."""

import json
import math
import shutil
from unittest import mock

import pytest
import yaml
from safetensors.torch import load_file

import deepinv
from deepinv.compression.pruning.pruner import Pruner
from deepinv.options import recipes
from deepinv.runs.checkpoint_files import CheckpointFiles, decode
from tests import tiny
from tests.commands import ROOT, metrics, summary, train
from tests.resuming import files

FILES = ROOT / "tests" / "files"
FOLDERS = sorted(path.relative_to(FILES / "runs").as_posix() for path in FILES.glob("runs/*/*"))
FINISHED = [name for name in FOLDERS if "finished" in name]
UNFINISHED = [name for name in FOLDERS if name not in FINISHED]
PRUNED = FILES / "runs/0.2/pruned"


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_released_folder_goes_on_from_its_saved_state(name, tmp_path, capsys):
    """Each holds the overrides that made it, and the step at which it was stopped."""
    copy = shutil.copytree(FILES / "runs" / name, tmp_path / "run")
    expected = json.loads((copy / "expected.json").read_text())
    done = [row for row in metrics(copy) if row["step"] <= expected["step"]]
    with mock.patch.object(Pruner, "survey", side_effect=AssertionError):
        train(copy, *expected["overrides"], all_images=True)
    assert f"Resuming after step {expected['step']} " in capsys.readouterr().out
    rows = metrics(copy)
    assert rows[: len(done)] == done and rows[len(done)]["step"] > expected["step"]
    assert rows[-1]["step"] == summary(copy)["steps"]
    assert yaml.safe_load((copy / "config.yaml").read_text())["output_dir"] == str(copy)
    train(copy, *expected["overrides"], all_images=True)
    assert "Already finished" in capsys.readouterr().out


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_stays_as_it_is(name, tmp_path, capsys):
    copy = shutil.copytree(FILES / "runs" / name, tmp_path / "run")
    before = files(copy)
    train(copy, *json.loads(before["expected.json"])["overrides"])
    output, errors = capsys.readouterr()
    assert "Already finished" in output and not errors
    assert files(copy) == before


def test_a_released_pruning_still_loads():
    path = FILES / "runs/0.3/finished_pruned"
    model = deepinv.load_pruned(tiny.teacher(), path / "student.safetensors")
    assert sum(weight.numel() for weight in model.parameters()) == summary(path)["parameters"]


def test_a_pruning_that_trained_all_layers_goes_on_by_todays_method(tmp_path, capsys):
    copy = shutil.copytree(PRUNED, tmp_path / "run")
    expected = json.loads((copy / "expected.json").read_text())
    files = CheckpointFiles(copy / "checkpoint")
    saved = decode(*files.read(), files.read_block)["student"]["trainer"]["descent"]["weights"]
    train(copy, *expected["overrides"])
    assert "Resuming after step 2" in capsys.readouterr().out
    rows = [row for row in metrics(copy) if "loss" in row]
    assert len(rows) == 4 and rows[-1]["loss/features"] > 0
    moved = load_file(copy / "student.safetensors")["0.weight"] - saved[0]["value"]
    assert 0 < moved.abs().max() < 0.003  # two steps of Adam at a rate of 0.001


@pytest.fixture
def new_defaults(monkeypatch):
    """A later version, in which an inversion has another learning rate."""
    monkeypatch.setitem(recipes()["pixels"], "lr", 0.25)


def test_a_run_goes_on_with_the_defaults_that_it_began_with(new_defaults, tmp_path, capsys):
    copy = shutil.copytree(FILES / "runs/0.2/invert", tmp_path / "run")
    expected = json.loads((copy / "expected.json").read_text())
    for typed in ("task.shift=0.25", "seed=1", "synthesis=plain_pixels"):
        with pytest.raises(SystemExit, match="2"):
            train(copy, *expected["overrides"], typed)
        assert "holds a job with other settings" in capsys.readouterr().err
    train(copy, *expected["overrides"])
    assert "Keeping the settings that the job began with" in capsys.readouterr().out
    used_then = 0.15 * math.sqrt(28 / 224)  # version 0.2 scaled its rate by the image's side
    saved = yaml.safe_load((copy / "config.yaml").read_text())
    assert saved["synthesis"]["lr"] == pytest.approx(used_then, rel=1e-3)
    train(copy, *expected["overrides"])
    assert "Already finished" in capsys.readouterr().out
