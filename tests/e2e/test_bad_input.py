"""Bad input ends a job with one message, before any work, and loses nothing."""

import gzip
import re

import pytest
import torch
import wandb

from deepinv.distributed.launch import join
from deepinv.errors import UserError
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from tests.commands import SMALL, launch, metrics, summary, train, write_idx
from tests.reference import close


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.stepz=3", "no such key: task.stepz=3"),
        ("+task.stepz=3", "task.stepz=3: no such key"),
        ("task=distil", "task/distil.*distill"),
        ("task.name=other", "task.*other"),
        ("task.steps=-1", "task.steps=-1: .* greater than 0"),
        ("task.steps=2.5", "task.steps=2.5: .* integer"),
        ("task.steps=true", "task.steps=True: .* integer"),
        ("task.steps", "task.steps"),
        ("task.steps=${nothing}", "nothing"),
        ("~task.name", "task: field required"),
        ("task.batch_size=1", "task.batch_size=1"),
        ("task.lr=nan", "task.lr=nan: .* finite"),
        ("seed=abc", "seed=abc"),
        ("precision=fp8", "precision=fp8: .*'fp16'"),
        ("jvp.kind=other", "jvp.kind=other: .*'match'"),
        ("jvp.every=0", "jvp.every=0"),
        ("statistics.scope=local", "statistics.scope=local"),
        ("synthesis.terms.class.weight=-1", "synthesis.terms.class.weight=-1"),
        ("wandb.project=a/b", "wandb.project=a/b"),
        ("output_dir=''", "output_dir=.*empty"),
        ("eval.data=/no/such/folder", "eval.data: .*/no/such/folder"),
        ("model.weights=/no/such/file", "/no/such/file"),
        (f"student.weights={fashion.TEACHER_WEIGHTS}", "does not fit.*stage5"),
        ("student.pretrained=true", "student.name=slim: pretrained=true"),
        ("model.std=[0]", "model.std.0=0: .* greater than 0"),
        ("model.mean=[0,0]", "does not fit 1 input channel"),
        ("model.input_size=[1,9,9]", r"model cannot take images of size \[1, 9, 9\]"),
        ("model.classes=[a,b]", "10 outputs, but model.classes names 2"),
        ("model=custom", "needs model.factory"),
        ("student=timm", "needs student.name"),
        ("task.control=real", "task.control=real with task.data=null"),
        ("task.data=/some/folder", "task.control=none with task.data"),
    ],
)
def test_a_bad_setting(refused, override, message):
    refused(message, override)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images-idx3", None, "has no file t10k-images"),
        ("images-idx3", b"version https://git-lfs", "cannot unpack .*t10k-images"),
        ("images-idx3", gzip.compress(bytes(99))[:-9], "cannot unpack .*t10k-images"),
        ("images-idx3", gzip.compress(bytes(99)), "not an IDX file"),
        ("labels-idx1", gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 40, 1])), "holds 1 values"),
        ("labels-idx1", torch.zeros(39), "40 t10k images, but 39 labels"),
        ("labels-idx1", torch.full((40,), 10), "label 10, but the model has 10 classes"),
        ("images-idx3", torch.zeros(40, 9, 9), r"size \(1, 9, 9\)"),
    ],
    ids=range(8),
)
def test_bad_images(refused, idx_folder, name, content, message):
    path = idx_folder / f"t10k-{name}-ubyte.gz"
    path.unlink()
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else write_idx(path, content)
    refused(message, f"eval.data={idx_folder}")


@pytest.mark.parametrize("rename", [str, str.upper, lambda name: name.replace("-idx", ".idx")])
def test_images_that_were_unpacked_or_renamed(idx_folder, rename):
    expected = read_idx(idx_folder, "t10k")
    for path in list(idx_folder.iterdir()):
        path.with_name(rename(path.stem)).write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    close(read_idx(idx_folder, "t10k"), expected, 0)


def check_used_folder(folder):
    with pytest.raises(SystemExit):
        train(folder, *SMALL)


def test_a_used_folder_is_not_overwritten(ranks, tmp_path, capsys):
    (tmp_path / "student.safetensors").write_text("mine")
    check_used_folder(tmp_path)
    assert "already holds student.safetensors" in capsys.readouterr().err
    ranks.run(check_used_folder, tmp_path)  # only rank 0 looks, and all stop
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_torchrun_shows_one_message(tmp_path):
    result = launch("train.py", "task.stepz=3", cwd=tmp_path, ranks=2)
    assert result.returncode != 0
    assert len([line for line in result.stderr.splitlines() if "task.stepz" in line]) == 1
    assert not (tmp_path / "outputs").exists()


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match=r"8 ranks .* 2 GPU"), join():
        pass


def test_a_loss_that_is_not_finite(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, *SMALL, "task.lr=1e30")
    assert re.search(r"loss/\w+ not finite at step \d", capsys.readouterr().err)
    assert not (tmp_path / "student.safetensors").exists()


@pytest.mark.parametrize("logged_in", [False, True])
def test_the_job_outlives_wandb(tmp_path, capsys, monkeypatch, logged_in):
    modes = []

    def init(mode, **_):
        modes.append(mode)
        raise wandb.errors.CommError("no connection")

    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: logged_in and not prompt)
    monkeypatch.setattr(wandb, "init", init)
    train(tmp_path, *SMALL, "wandb.mode=auto")
    assert modes == ["online"] * logged_in + ["offline"]
    assert "no connection" in capsys.readouterr().err
    assert len(metrics(tmp_path)) == summary(tmp_path)["steps"] == 4
