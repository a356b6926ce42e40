"""Run folders that released versions began."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file

from deepinv.options import recipes
from deepinv.runs.checkpoint_files import CheckpointFiles, decode
from tests.commands import ROOT, metrics, train
from tests.reference import close

FILES = ROOT / "tests" / "files"
PRUNED = FILES / "runs/0.2/pruned"


@pytest.mark.parametrize("path", sorted({*FILES.glob("runs/*/*")} - {PRUNED}), ids=lambda p: p.name)
def test_a_released_folder_resumes(path, tmp_path, capsys):
    """Each holds the overrides that made it, and the losses of its unbroken run."""
    copy = shutil.copytree(path, tmp_path / "run")
    expected = json.loads((copy / "expected.json").read_text())
    train(copy, *expected["overrides"], holdout=True, all_images=True)
    assert "Resuming after step" in capsys.readouterr().out
    name = expected.get("metric", "loss")
    close([row[name] for row in metrics(copy) if name in row], expected["losses"], 1e-6)
    assert yaml.safe_load((copy / "config.yaml").read_text())["output_dir"] == str(copy)


def test_a_pruning_that_trained_all_layers_goes_on_by_todays_method(tmp_path, capsys):
    copy = shutil.copytree(PRUNED, tmp_path / "run")
    expected = json.loads((copy / "expected.json").read_text())
    files = CheckpointFiles(copy / "checkpoint")
    saved = decode(*files.read(), files.read_block)["student"]["trainer"]["descent"]["weights"]
    train(copy, *expected["overrides"])
    assert "Resuming after step 2" in capsys.readouterr().out
    rows = [row for row in metrics(copy) if "loss" in row]
    close([row["loss"] for row in rows[:2]], expected["losses"], 1e-6)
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
    assert "synthesis.lr=0.25 (was 0.15)" in capsys.readouterr().out
    close([row["loss"] for row in metrics(copy)], expected["losses"], 1e-6)
    train(copy, *expected["overrides"])
    assert "Already finished" in capsys.readouterr().out
