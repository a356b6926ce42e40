"""A job that is cut off anywhere ends as an unbroken one, and a folder is never misused."""

import errno
import shutil
from unittest import mock

import pytest
import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from deepinv.execution.optimizer import ScaledOptimizer
from deepinv.models import fashion
from deepinv.runs import checkpoint_files as checkpoint
from deepinv.runs import run_folder as folder
from tests.commands import INVERT, SMALL, metrics, shared_figures, summary, train
from tests.faults import STUDENT
from tests.reference import close
from tests.resuming import cut_off, files, results
from tests.tiny import TEACHER

DISTILL = [*SMALL, *STUDENT, "synthesis.width=2"]
PIXELS = [
    "synthesis=pixels",
    *SMALL,
    *TEACHER,
    *STUDENT,
    "task.pool_size=7",
    "statistics.carry=0.5",
]
PRUNED = [*SMALL, *TEACHER, "student=pruned", "student.ratio=0.2", "task.images=8"]
JOBS = {
    "distill": [*DISTILL, *TEACHER],
    "meta-learned": [
        *DISTILL,
        *TEACHER,
        "synthesis.meta_lr=0.01",
        "precision=fp16",
        "task.pool_size=7",
    ],
    "pixels": PIXELS,
    "pruned": PRUNED,
    "controls": [*DISTILL, *TEACHER, "controls=true", "task.steps=2"],
    "invert": [*INVERT, "verifier=fashion", "statistics.carry=1", "task.classes=[1,2]"],
    "plain pixels": [
        *INVERT,
        *TEACHER,
        "synthesis=plain_pixels",
        "task.batch_size=2",
        "task.images=3",
    ],
    "stacked groups": [*INVERT, *TEACHER, "task.batch_size=2", "task.micro_batch=6"],
    "quantize": ["task=quantize", *INVERT[1:], *TEACHER],
    "pruned and quantized": [
        *INVERT,
        *TEACHER,
        "task=quantize",
        "student=pruned",
        "task.recovery.steps=2",
    ],
    "hints on fields": ["synthesis=fields", *SMALL, *TEACHER, *STUDENT, "task.head_start=0.5"],
    "pretrain": ["task=pretrain", "task.data=IDX", "task.steps=4", "task.batch_size=9"],
    "inspect": ["task=inspect", "task.batch_size=9"],
    "ntk": ["task=ntk", *TEACHER, "task.images=4", "task.classes=[0,1,2,3]"],
}


def settings_of(name, idx_folder):
    own = [word.replace("IDX", str(idx_folder)) for word in JOBS[name]]
    return [f"eval.data={idx_folder}", "log_every=1", *own]


def in_pieces(path, overrides, saves):
    """Later starts get further, since a start repeats the work that no checkpoint holds."""
    starts = next(count for count in range(1, 50) if cut_off(path, overrides, saves + count // 3))
    assert starts > 1


@pytest.mark.parametrize("name", JOBS)
def test_a_job_in_pieces_is_the_unbroken_one_bit_for_bit(name, tmp_path, idx_folder):
    overrides = settings_of(name, idx_folder)
    train(tmp_path / "whole", *overrides)
    saves = {"quantize": 6, "pruned": 2, "pruned and quantized": 12}.get(name, 1)
    in_pieces(tmp_path / "pieces", overrides, saves)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


@pytest.mark.parametrize("name", ["distill", "plain pixels"])
def test_so_it_is_on_three_ranks(name, ranks, tmp_path, idx_folder):
    overrides = settings_of(name, idx_folder)
    ranks.run(train, tmp_path / "whole", *overrides)
    ranks.run(in_pieces, tmp_path / "pieces", overrides, 1)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


@pytest.mark.parametrize("name", ["distill", "pixels", "invert", "pretrain", "inspect", "ntk"])
def test_the_world_size_may_change_at_any_start(name, ranks, tmp_path, idx_folder):
    overrides = [*settings_of(name, idx_folder), "precision=fp64"]
    whole, pieces, saves = (
        tmp_path / "whole",
        tmp_path / "pieces",
        1 + (name in ("distill", "pixels")),
    )
    train(whole, *overrides)
    while not (pieces / "summary.json").exists():
        cut_off(pieces, overrides, saves)
        ranks.run(cut_off, pieces, overrides, saves)
    close(shared_figures(pieces), shared_figures(whole), 1e-8)
    for path in whole.glob("*.safetensors"):
        close(load_file(pieces / path.name), load_file(path), 1e-6)
    numbers = [
        {k: v for k, v in results(one)[1].items() if type(v) is float} for one in (pieces, whole)
    ]
    close(*numbers, 1e-6)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    train(home / "finished", *DISTILL)
    assert not cut_off(home / "unfinished", DISTILL, 7)
    return home


@pytest.fixture
def unfinished(runs, tmp_path):
    return shutil.copytree(runs / "unfinished", tmp_path / "run")


def refuses(path, capsys, message, *changes):
    before = files(path)
    with pytest.raises(SystemExit, match="2"):
        train(path, *DISTILL, *changes)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files(path) == before


def test_a_finished_job_is_not_redone(runs, capsys):
    before = files(runs / "finished")
    train(runs / "finished", *DISTILL, "log_every=2")
    assert "Already finished" in capsys.readouterr().out
    assert files(runs / "finished") == before
    refuses(runs / "finished", capsys, "task.steps=5 (was 4)", "task.steps=5")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed=1 (was 0)"),
        ("synthesis.terms.class.weight=2", "synthesis.terms.class.weight=2.0 (was 0.5)"),
        ("+student.options.width=2", "student.options.width=2 (was null)"),
        ("precision=fp64", "precision=fp64 (was "),
    ],
)
def test_another_job_is_refused(unfinished, capsys, change, message):
    refuses(unfinished, capsys, message, change)


def test_settings_that_only_run_or_watch_may_change(runs, unfinished, idx_folder, capsys):
    changes = ["log_every=9", "checkpoint_every=3", "wandb.name=other", "task.micro_batch=2"]
    train(unfinished, *DISTILL, *changes, f"eval.data={idx_folder}", "eval.every=7")
    assert "Resuming after step 2 of 4" in capsys.readouterr().out
    assert [row["step"] for row in metrics(unfinished)] == [1, 2, 4]
    assert summary(unfinished)["eval_images"] == 40
    close(metrics(unfinished)[-1]["loss"], metrics(runs / "finished")[-1]["loss"], 1e-2)


def test_weights_that_changed_under_their_name(tmp_path, capsys):
    weights = load_file(fashion.TEACHER_WEIGHTS)
    save_file(weights, path := tmp_path / "teacher.safetensors")
    cut_off(tmp_path / "run", [*DISTILL, f"model.weights={path}"], 2)
    save_file(weights | {"head.bias": weights["head.bias"] + 1}, path)
    refuses(tmp_path / "run", capsys, "what model holds has changed", f"model.weights={path}")


def test_targets_that_changed_under_their_name(tmp_path, idx_folder, capsys):
    train(tmp_path / "seen", "task=inspect", f"task.data={idx_folder}")
    setting = f"statistics.targets={(path := tmp_path / 'seen' / 'moments.safetensors')}"
    cut_off(tmp_path / "run", [*DISTILL, setting], 2)
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    refuses(tmp_path / "run", capsys, "what statistics.targets holds has changed", setting)


def test_weights_that_the_last_step_breaks(tmp_path, idx_folder, capsys):
    step = ScaledOptimizer.step
    with (
        mock.patch.object(ScaledOptimizer, "step", lambda self, loss: step(self, loss * torch.nan)),
        pytest.raises(SystemExit, match="2"),
    ):
        train(tmp_path / "run", *settings_of("pretrain", idx_folder), "task.steps=1")
    assert "weights not finite at step 1" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_two_jobs_cannot_write_one_folder(unfinished, capsys, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_PATIENCE", 0)
    with FileLock(unfinished / "checkpoint" / "lock"):
        refuses(unfinished, capsys, "in use by another job")


@pytest.mark.parametrize("damage", ["truncated", "newer", "block", "code"])
def test_a_damaged_folder(unfinished, capsys, damage):
    path, message = unfinished / "checkpoint" / checkpoint.STATE, "cannot resume from"
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-9])
    elif damage == "newer":
        with safe_open(path, "pt") as file:
            save_file(load_file(path), path, file.metadata() | {"format_version": "99"})
        message = "its format is 99"
    elif damage == "block":
        next(path.parent.glob("block-*")).unlink()
    else:
        (unfinished / "config.yaml").write_text("!!python/object/apply:os.getcwd []")
        message = "cannot read"
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        train(unfinished, *DISTILL)
    assert message in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize("writes", range(3))
def test_a_full_disk(runs, unfinished, capsys, writes):
    left = iter(range(writes))

    def filling(tensors, path, *more):
        if next(left, None) is None:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path, *more)

    with (
        mock.patch.object(checkpoint, "save_tensors", filling),
        pytest.raises(SystemExit, match="2"),
    ):
        train(unfinished, *DISTILL, "checkpoint_every=1")
    assert "No space left" in capsys.readouterr().err
    with (unfinished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    train(unfinished, *DISTILL)
    assert results(unfinished) == results(runs / "finished")
