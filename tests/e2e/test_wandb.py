"""wandb's real client against a stand-in server: no row is lost, whatever stops a job."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
import wandb

from deepinv.jobs.result import Result
from deepinv.runs.run_folder import RunFolder
from tests.commands import INVERT, SMALL, metrics, summary, train
from tests.faults import STUDENT
from tests.tiny import TEACHER

JOB = [*INVERT, *TEACHER]
FULL = Path("/dev/full")
pytestmark = pytest.mark.usefixtures("server")


def only_run(server, folder):
    """Upload the offline segments, if any."""
    if segments := sorted(folder.glob("wandb/offline-run-*")):
        subprocess.run([sys.executable, "-m", "wandb", "sync", *segments], check=True, timeout=120)
    (run,) = server.runs.values()
    return run


def losses(rows, step):
    return [(row[step], pytest.approx(row["loss"])) for row in rows]


def at_row(step, *actions):
    write = RunFolder.append_metrics

    def append_metrics(self, row):
        for action in actions if row["step"] == step else ():
            action()
        write(self, row)

    return mock.patch.object(RunFolder, "append_metrics", append_metrics)


def stop_the_service():
    """The one that this process started."""
    children = [x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE]
    (service,) = (one for one in children if one.name() == "wandb-core")
    service.terminate()
    service.wait(30)


def test_a_job_online(server, tmp_path, capsys):
    train(run := tmp_path / "run", *JOB, "wandb.mode=auto", "wandb.artifacts=true", report=True)
    sent = only_run(server, run)
    assert losses(sent.rows, "_step") == losses(metrics(run), "step")
    assert {"images", "curves"} <= sent.rows[-1].keys()
    assert sent.rows[-1]["images"]["path"] in server.files
    assert (sent.summary["gap"], sent.exit_codes) == (summary(run)["gap"], [0])
    assert json.loads(sent.config)["task"]["value"]["images"] == 7
    (name,) = server.committed
    assert server.artifacts == {name: "images"}
    for path in run.glob("images/*/*.png"):
        assert server.files[f"{name}/{path.relative_to(run)}"] == path.read_bytes()
    assert f"{server.url}/me/deepinv/runs/" in capsys.readouterr().out
    assert summary(run)["warnings"] == []


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_logging_goes_on_after_a_timeout_and_does_not_wait_again(mode, server, tmp_path, capsys):
    timeouts = mock.PropertyMock(side_effect=TimeoutError("Timed out waiting for response"))
    with mock.patch.object(wandb.Run, "step", timeouts):
        train(run := tmp_path / "run", *JOB, f"wandb.mode={mode}")
    sent = only_run(server, run)
    assert losses(sent.rows, "_step") == losses(metrics(run), "step")
    assert (sent.exit_codes, timeouts.call_count) == ([0], 1)
    assert "warning" not in capsys.readouterr().err


def train_and_leave(folder, environment):
    with mock.patch.dict(os.environ, environment):
        train(folder / "run", *JOB, "wandb.mode=online", "wandb.artifacts=true")
        (folder / f"left-{dist.get_rank()}").touch()
        if dist.get_rank() == 0:
            wandb.teardown()


def test_the_other_ranks_leave_before_an_upload_that_copies_nothing(ranks, server, tmp_path):
    def stored_by_wandb():
        paths = [*tmp_path.glob("data/**/*"), *tmp_path.glob("cache/**/*")]
        return {path.read_bytes() for path in paths if path.is_file()}

    def create_slowly(given, create=server._CreateArtifact):
        deadline = time.monotonic() + 30
        while len(list(tmp_path.glob("left-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        left.extend(sorted(path.name for path in tmp_path.glob("left-*")))
        copies.update(stored_by_wandb())
        return create(given)

    left, copies = [], set()
    server._CreateArtifact = create_slowly
    ranks.run(train_and_leave, tmp_path, server.environment(tmp_path))
    assert left == ["left-1", "left-2"]
    images = {path.read_bytes() for path in tmp_path.glob("run/images/*/*.png")}
    assert len(images) == summary(tmp_path / "run")["images"] == 7
    assert images <= set(server.files.values()) and len(server.committed) == 1
    assert not images & (copies | stored_by_wandb())


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_sigterm_to_every_process_of_the_job(mode, server, tmp_path, capsys):
    run, overrides = tmp_path / "run", [*JOB, f"wandb.mode={mode}"]
    with (
        at_row(3, stop_the_service, lambda: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(SystemExit, match="143"),
    ):
        train(run, *overrides)
    assert "warning" not in capsys.readouterr().err
    if mode == "online":
        assert losses(only_run(server, run).rows, "_step") == losses(metrics(run), "step")
    train(run, *overrides)
    assert losses(only_run(server, run).rows, "_step") == losses(metrics(run), "step")
    assert len(metrics(run)) == 6


def test_steps_that_are_done_again_are_sent_once(server, tmp_path):
    run, overrides = tmp_path / "run", [*JOB, "wandb.mode=offline", "checkpoint_every=2"]
    with at_row(4, lambda: sys.exit(9)), pytest.raises(SystemExit, match="9"):
        train(run, *overrides)
    with at_row(5, stop_the_service):
        train(run, *overrides)
    assert losses(only_run(server, run).rows, "_step") == losses(metrics(run), "step")


def test_a_resume_after_the_last_step(server, tmp_path):
    run, overrides = tmp_path / "run", [*SMALL, *TEACHER, *STUDENT, "wandb.mode=online"]
    overrides += ["synthesis.width=2", "task.steps=1", "wandb.artifacts=true"]
    with (
        mock.patch.object(Result, "save_files", side_effect=SystemExit(9)),
        pytest.raises(SystemExit, match="9"),
    ):
        train(run, *overrides)
    train(run, *overrides, report=True)
    sent = only_run(server, run)
    assert "curves" in sent.rows[-1]
    assert sent.rows[-1]["loss"] == pytest.approx(metrics(run)[-1]["loss"])
    assert sent.exit_codes == [1, 0]
    (name,) = server.committed
    assert server.files[f"{name}/student.safetensors"] == (run / "student.safetensors").read_bytes()


@pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")
def test_a_debug_log_on_a_full_disk(tmp_path, capsys):
    def fill():
        for handler in logging.getLogger("wandb").handlers:
            if getattr(handler, "baseFilename", "").startswith(str(tmp_path)):
                with FULL.open("wb") as full:
                    os.dup2(full.fileno(), handler.stream.fileno())

    with at_row(2, fill):
        train(tmp_path / "run", *JOB, "wandb.mode=offline")
    assert "Traceback" not in capsys.readouterr().err
    assert summary(tmp_path / "run")["images"] == 7


@pytest.mark.parametrize("is_typed", [False, True])
def test_the_variables_of_wandb_hold_unless_a_key_is_typed(is_typed, server, tmp_path, monkeypatch):
    for name in ("PROJECT", "ENTITY", "NAME", "RUN_GROUP"):
        monkeypatch.setenv(f"WANDB_{name}", f"set-{name}")
    typed = ["wandb.project=deepinv", "wandb.entity=e", "wandb.name=n", "wandb.group=g"]
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    train(tmp_path / "sweep", *JOB, "wandb.mode=auto", *typed * is_typed, "--multirun")
    fields = only_run(server, tmp_path / "sweep" / "0").fields
    expected = ["set-PROJECT", "set-ENTITY", "set-NAME", "set-RUN_GROUP"]
    assert [fields[key] for key in ("project", "entity", "displayName", "groupName")] == (
        [word.partition("=")[2] for word in typed] if is_typed else expected
    )
    assert not [*home.iterdir(), *tmp_path.rglob("multirun.yaml")]


@pytest.mark.parametrize("mode", ["offline", "disabled", "dryrun"])
def test_a_user_who_told_wandb_to_stay_offline(mode, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if mode == "dryrun":
        monkeypatch.setenv("WANDB_MODE", mode)
    else:  # as `wandb offline` and `wandb disabled` leave it
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb" / "settings").write_text(f"[default]\nmode = {mode}\n")
    train(tmp_path / "run", *JOB, "wandb.mode=auto")
    assert not server.runs
    assert any(tmp_path.glob("run/wandb/offline-run-*")) == (mode != "disabled")
