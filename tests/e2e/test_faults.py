"""Signals, lost ranks, errors on one rank, several launchers and sweeps."""

import os
import re
import shlex
import signal
import socket
import time

import pytest
from safetensors.torch import load_file

from deepinv.cli.choices import defaults_of
from tests.commands import (
    INVERT,
    LOOPBACK,
    SMALL,
    composed,
    finish,
    launch,
    metrics,
    saved_images,
    start,
    summary,
    train,
    wandb_records,
)
from tests.faults import STUDENT, fault
from tests.reference import close
from tests.resuming import results
from tests.tiny import TEACHER

DISTILL = [*SMALL, *TEACHER, *STUDENT, "checkpoint_every=1"]
QUICK = [*INVERT, *TEACHER, "checkpoint_every=1", "precision=fp64"]


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def runs_of(folder):
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return [next(one.run for one in wandb_records(path) if one.HasField("run")) for path in paths]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("job", [DISTILL, QUICK], ids=["distill", "invert"])
def test_a_signal_saves_and_stops(tmp_path, capsys, name, job):
    overrides = [*job, "checkpoint_every=99", fault(name, at=6)]
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match=str(128 + signal.Signals[name])):
        train(tmp_path / "run", *overrides)
    (step,) = re.findall(rf"stopped by {name}, and saved at step (\d)", capsys.readouterr().err)
    assert signal.getsignal(signal.SIGTERM) is handler
    train(tmp_path / "run", *overrides)
    assert f"Resuming after step {step}" in capsys.readouterr().out
    train(tmp_path / "whole", *overrides)
    assert results(tmp_path / "run") == results(tmp_path / "whole")


@pytest.mark.parametrize(("job", "step"), [(DISTILL, 3), (QUICK, 5)], ids=["distill", "invert"])
def test_a_loss_that_is_not_finite_between_logged_steps(tmp_path, capsys, job, step):
    overrides = [*job, "log_every=99", "checkpoint_every=2", fault("undefined", at=6)]
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", *overrides)
    assert f"loss/fault not finite at step {step}." in capsys.readouterr().err
    state = load_file(tmp_path / "run" / "checkpoint" / "state.safetensors")
    assert all(tensor.isfinite().all() for tensor in state.values())
    train(tmp_path / "run", *overrides)
    assert f"Resuming after step {step - 1}" in capsys.readouterr().out


def test_running_out_of_memory_names_the_setting(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", *QUICK, fault("memory", at=3))
    assert capsys.readouterr().err == "error: out of memory. Lower task.micro_batch\n"
    train(tmp_path / "run", *QUICK, fault("memory", at=3), "task.micro_batch=1")
    assert summary(tmp_path / "run")["images"] == 7


def test_sigterm_to_one_rank_stops_all_and_the_printed_command_goes_on(tmp_path):
    overrides = [*QUICK, "checkpoint_every=99", fault("SIGTERM", rank=1, at=3), "output_dir='a b'"]
    first = launch("train.py", *overrides, cwd=tmp_path, ranks=2)
    assert first.stderr.count("stopped by SIGTERM, and saved at step 4") == 1  # two of each group
    words = shlex.split(re.findall("To resume: (.*)", first.stdout)[0])
    assert words[:2] == ["torchrun", "--nproc_per_node=2"]
    second = launch(*words[2:], cwd=tmp_path)
    assert "Resuming after step 4" in second.stdout, second.stderr
    assert [row["step"] for row in metrics(tmp_path / "a b")] == [2, 4, 5, 6]
    ids = [run.run_id for run in runs_of(tmp_path / "a b")]
    assert len(ids) == 2
    assert ids[0] == ids[1]


def test_torchrun_carries_on_after_a_lost_rank(tmp_path):
    overrides = [*QUICK, fault("SIGKILL", rank=1, at=4), "wandb.mode=disabled"]
    launcher = [*LOOPBACK, "--max-restarts=1"]
    result = launch("train.py", *overrides, cwd=tmp_path, ranks=2, launcher=launcher)
    assert result.returncode == 0, result.stderr
    assert "Resuming after step 4" in result.stdout  # two of each group
    (folder,) = (tmp_path / "outputs").iterdir()
    train(tmp_path / "whole", *overrides)
    close(saved_images(folder), saved_images(tmp_path / "whole"), 0)


def two_launchers(tmp_path, *overrides):
    """Each in a folder of its own, as if they shared no disk. The second is two seconds late."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    launcher, processes = [*LOOPBACK, endpoint, "--nnodes=2", "--rdzv-id=job"], []
    for name, pause in (("a", 2), ("b", 0)):
        (home := tmp_path / name).mkdir(exist_ok=True)
        processes.append(start("train.py", *overrides, cwd=home, ranks=1, launcher=launcher))
        time.sleep(pause)
    return [finish(process) for process in processes]


def test_an_error_on_one_machine_ends_both_and_both_resume(tmp_path):
    overrides = [*QUICK, fault("raise", rank=1, at=4), "wandb.mode=disabled", "output_dir=run"]
    for result in two_launchers(tmp_path, *overrides):
        assert result.returncode != 0
        assert re.search(r"rank 1: Traceback(.|\n)*ValueError: a fault of one rank", result.stderr)
    assert [one.returncode for one in two_launchers(tmp_path, *overrides)] == [0, 0]
    (folder,) = tmp_path.glob("*/run")
    (tmp_path / "fault").touch()
    train(tmp_path / "whole", *overrides[:-1])
    close(saved_images(folder), saved_images(tmp_path / "whole"), 0)


def test_a_sweep_under_torchrun(tmp_path):
    sweep = ["--multirun", *INVERT, *TEACHER, "task.images=2", "seed=0,1,2", "wandb.artifacts=true"]
    result = launch("train.py", *sweep, cwd=tmp_path, ranks=2)
    assert result.returncode == 0, result.stderr
    folders = sorted(path for path in (tmp_path / "outputs").iterdir() if path.is_dir())
    assert [summary(folder)["seed"] for folder in folders] == [0, 1, 2]
    runs = [run for folder in folders for run in runs_of(folder)]
    assert len({run.run_id for run in runs}) == len(runs) == 3
    assert {run.run_group for run in runs} == {folders[0].name.removesuffix("_0")}
    records = wandb_records(next(folders[0].glob("wandb/offline-run-*/*.wandb")))
    (artifact,) = (one.artifact for one in records if one.HasField("artifact"))
    assert artifact.type == "images"
    assert len(artifact.manifest.contents) == 2


@pytest.mark.parametrize(
    ("typed", "made"),
    [
        ("sweep", "sweep/0 sweep/1"),
        ("s${seed}", "s4 s5"),
        ("'a,b'", "a,b/0 a,b/1"),
        ("${oc.env:HOME}/n", "n/0 n/1"),
    ],
)
def test_the_folders_of_a_sweep(tmp_path, monkeypatch, capsys, typed, made):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        train("unused", *INVERT, "task.images=1", "seed=4,5", f"output_dir={typed}", "--multirun")
    assert [summary(tmp_path / name)["seed"] for name in made.split()] == [4, 5]
    assert capsys.readouterr().out.count("Already finished") == 2


def test_the_printed_command_resumes_the_whole_sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep = ["output_dir=null", "--multirun", *QUICK, "seed=0,1", fault("SIGTERM", at=3)]
    with pytest.raises(SystemExit, match="143"):
        train("unused", *sweep)
    train("unused", *shlex.split(re.findall("To resume: (.*)", capsys.readouterr().out)[0])[2:])
    assert "Resuming after step 2" in capsys.readouterr().out
    folders = sorted(path for path in (tmp_path / "outputs").iterdir() if path.is_dir())
    assert [summary(folder)["seed"] for folder in folders] == [0, 1]


@pytest.mark.parametrize("name", ["7", "2024.10", "1_0", "007"])
def test_a_folder_whose_name_looks_like_a_number(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    train("unused", "task=inspect", "task.batch_size=1000", f"output_dir={name}")
    modes = {path.stat().st_mode for path in (tmp_path / name).iterdir() if path.is_file()}
    assert len(modes) == 1


def test_wandb_failing_in_mid_run(tmp_path, capsys, monkeypatch):
    import wandb

    class Run:
        dir, offline, summary, steps, step = "files", True, {}, [], 0

        def log(self, values, step, commit):
            self.steps.append(step)
            if step == 2:
                raise wandb.errors.CommError("gone")

        def finish(self, exit_code):
            raise wandb.errors.CommError("still gone")

    monkeypatch.setattr(wandb, "init", lambda **_: Run())
    train(tmp_path / "run", *INVERT, "wandb.mode=offline")
    assert (Run.steps, capsys.readouterr().err.count("gone")) == ([1, 2], 1)
    assert len(metrics(tmp_path / "run")) == summary(tmp_path / "run")["steps"] == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.input_size=[3,9000,32]", "model.input_size.1=9000: .* 8192"),
        ("task=invert task.images=10000001", "task.images=10000001: .* 10000000"),
        ("task.batch_size=70000", "task.batch_size=70000: .* 65536"),
        ("task.steps=999999999 task.pool_size=999999999", "task.pool_size=999999999 .* is 250"),
        ("checkpoint_every=0", "checkpoint_every=0"),
    ],
)
def test_the_limits(refused, overrides, message):
    refused(message, *overrides.split())


def test_a_file_of_weights_beyond_the_limit(refused, tmp_path):
    (path := tmp_path / "huge.pth").touch()
    os.truncate(path, 51 * 10**9)  # sparse
    refused("huge.pth has 51 GB", f"model.weights={path}")


def test_every_setting_in_the_help_exists(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        train(tmp_path, "--help")
    page = capsys.readouterr().out
    keys = set(re.findall(r"(?<![-\w])([a-z_.]+)=", page)) - {"key", "experiment"}
    for name in re.findall(r"experiment=(\w+)", page):
        assert composed(f"experiment={name}").task
    assert len(keys) > 15
    for key in keys:
        assert any(
            has_key(defaults_of(task), key)
            for task in ("distill", "quantize", "inspect", "compare")
        )


def has_key(settings, key):
    head, _, rest = key.partition(".")
    return head in settings and (not rest or has_key(settings[head], rest))
