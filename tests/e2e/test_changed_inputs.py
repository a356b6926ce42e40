"""A new start notices what has changed or been damaged since the last, finished or not."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from deepinv.images.folders import image_name, png_bytes, write_durably
from deepinv.runs.checkpoint_files import STATE
from tests import tiny
from tests.commands import INVERT, ROOT, SMALL, metrics, summary, train
from tests.faults import STUDENT
from tests.resuming import cut_off, files
from tests.tiny import TEACHER

CODE = """
import torch
from torch import nn
from tests import faults, tiny

class Activation(nn.Module):
    def forward(self, x):
        return torch.relu(x)

def teacher():
    model = tiny.teacher()
    model[2] = Activation()
    return model

def student():
    return nn.Sequential(nn.Dropout(0.1), faults.student())

def term():
    return lambda batch: batch.images.mean((1, 2, 3))
"""
DISTILL = [*SMALL, *TEACHER, *STUDENT, "synthesis.width=2"]
CALIBRATE = [*INVERT, *TEACHER, "task=calibrate"]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def refuses(run, capsys):
    def check(message, overrides):
        before = files(run)
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            train(run, *overrides)
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        redone = {"metrics.jsonl": None}  # it loses the rows after the checkpoint
        assert files(run) | redone == before | redone

    return check


def test_code(run, refuses, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (path := tmp_path / "nets.py").write_text(CODE)
    overrides = [*DISTILL, f"model.factory={path}:teacher", f"student.factory={path}:student"]
    overrides.append(f"+synthesis.terms.own={{weight:1,_target_:{path}:term}}")
    assert not cut_off(run, overrides, 2)
    for old, new, message in [
        ("torch.relu", "torch.tanh", "what model holds has changed"),
        ("Dropout(0.1)", "Dropout(0.25)", "a Dropout has p=0.25 (was 0.1)"),
        ("images.mean", "images.std", "synthesis.terms.own._target_ holds has changed"),
    ]:
        path.write_text(CODE.replace(old, new))
        refuses(message, overrides)
    path.write_text(CODE.replace("def term():", "def term():  # a remark"))
    train(run, *overrides)
    assert "Resuming" in capsys.readouterr().out
    path.write_text(CODE.replace("torch.relu", "torch.tanh"))
    refuses("the same weights give other outputs", overrides)


def test_any_image_of_a_folder(run, refuses, tmp_path, capsys):
    images, data = torch.randint(256, (40, 1, 28, 28), dtype=torch.uint8), tmp_path / "data"
    write_images(data, images, 0)
    overrides = [*TEACHER, "task=inspect", "task.batch_size=9", f"task.data={data}"]
    assert not cut_off(run, overrides, 1)
    for _ in ("unfinished", "finished"):
        write_images(data, images[:1], 37)
        refuses("what task.data holds has changed", overrides)
        write_images(data, images, 0)
        (data / "notes.txt").touch()
        train(run, *overrides)
    assert "Already finished" in capsys.readouterr().out


@pytest.mark.parametrize("job", [[*INVERT, *TEACHER], CALIBRATE], ids=["invert", "calibrate"])
def test_the_images_that_were_made(job, run, refuses, tmp_path):
    assert not cut_off(run, job, 4)
    kept = shutil.copytree(run / "images", tmp_path / "kept")
    next(run.rglob("0000001.png")).write_bytes(next(run.rglob("0000002.png")).read_bytes())
    refuses("0000001.png has changed", job)
    shutil.rmtree(run / "images")
    refuses("0000000.png is missing", job)
    shutil.copytree(kept, run / "images")
    train(run, *job)
    next(run.rglob("0000006.png")).unlink()
    refuses("is finished, but images has changed", job)


def test_the_files_of_a_checkpoint(run, refuses, capsys):
    assert not cut_off(run, DISTILL, 7)
    state, block = run / "checkpoint" / STATE, next(run.glob("checkpoint/block-*"))
    for path in (state, block):
        sound = path.read_bytes()
        at = len(sound) // 2 if path is block else -2000
        path.write_bytes(sound[:at] + bytes(1000) + sound[at + 1000 :])
        refuses("is damaged", DISTILL)
        path.write_bytes(sound)
    sound = state.read_bytes()
    with safe_open(state, "pt") as file:
        metadata = file.metadata()
    metadata["state"] = metadata["state"].replace('"done": 2', '"done": 3')
    save_file({name: one.clone() for name, one in load_file(state).items()}, state, metadata)
    refuses("is damaged", DISTILL)
    state.write_bytes(sound)
    (run / "metrics.jsonl").write_bytes(b"\0" + (run / "metrics.jsonl").read_bytes())
    train(run, *DISTILL)
    assert [row["step"] for row in metrics(run)] == [2, 3, 4]
    assert "lost 1 row" in summary(run)["warnings"][0]


def test_the_results_of_a_finished_job(run, refuses, idx_folder, capsys):
    train(run, *DISTILL)
    sound = (path := run / "student.safetensors").read_bytes()
    path.write_bytes(sound[:-9])
    refuses("student.safetensors has changed", DISTILL)
    path.unlink()
    refuses("student.safetensors is missing", DISTILL)
    (run / "summary.json").unlink()
    train(run, *DISTILL)
    assert path.read_bytes() == sound
    train(run, *DISTILL, f"eval.data={idx_folder}")
    assert "scored again" in capsys.readouterr().out
    assert (summary(run)["eval_images"], path.read_bytes()) == (40, sound)


def test_a_released_folder_that_has_lost_an_image(run, capsys):
    shutil.copytree(ROOT / "tests/files/runs/0.2/invert", run)
    next(run.rglob("0000001.png")).unlink()
    with pytest.raises(SystemExit, match="2"):
        train(run, *json.loads((run / "expected.json").read_text())["overrides"])
    assert "0000001.png is missing" in capsys.readouterr().err


def test_a_released_folder_still_notices_other_weights(run, capsys):
    shutil.copytree(ROOT / "tests/files/runs/0.2/pruned", run)
    overrides = json.loads((run / "expected.json").read_text())["overrides"]
    model = tiny.teacher()
    model[0].bias.data[0] += 1
    with mock.patch.object(tiny, "teacher", lambda: model), pytest.raises(SystemExit, match="2"):
        train(run, *overrides)
    assert "what model holds has changed" in capsys.readouterr().err


def write_images(folder, images, first):
    for number, pixels in enumerate(images, first):
        write_durably(folder / image_name(number), png_bytes(pixels))
