"""A job beside the user's own files, after damage to its own, and under the rules of Windows."""

import errno
import fcntl
import io
import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import save

from deepinv.runs import checkpoint_files, run_folder
from tests.commands import INVERT, SMALL, summary, train
from tests.faults import STUDENT
from tests.resuming import cut_off, files
from tests.tiny import TEACHER

DISTILL = [*SMALL, *TEACHER, *STUDENT, "synthesis.width=2", "task.pool_size=5"]
CONTENT = save({"values": torch.ones(3)})


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(CONTENT)
    return dict.fromkeys(names, CONTENT)


def test_a_job_deletes_and_overwrites_only_what_it_wrote(tmp_path, monkeypatch, server):
    names = ["block-3.pth", "block-3.safetensors", "block-pool-0.safetensors", "block-a/b"]
    names += [".tmpAbC", "state.safetensors.partial", "run.json.partial"]
    names = [f"checkpoint/{name}" for name in names]
    names += ["config.yaml.partial", "grid.png.partial", "student.safetensors.partial"]
    names += [f"wandb/{x}" for x in ("debug.log", "debug-internal.log", "latest-run", "next-step")]
    theirs = put(run := tmp_path / "project", *names)
    monkeypatch.chdir(run)
    assert not cut_off(".", DISTILL, 6)
    left = put(run / "checkpoint", "block-x.deepinv.safetensors", ".x.0.deepinv.partial/.tmpX")
    train(".", *DISTILL, "checkpoint_every=1", "wandb.mode=offline")
    assert theirs.items() <= files(run).items()
    assert not left.keys() & files(run / "checkpoint").keys()
    assert not (run / "checkpoint/block-pool-0.deepinv.safetensors").exists()


@pytest.mark.parametrize("name", ["state.safetensors", "finished.json", "run.json", "lock"])
def test_a_name_that_the_job_needs_is_taken(name, tmp_path, capsys):
    theirs = put(tmp_path, f"checkpoint/{name}")
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path, *DISTILL)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"checkpoint/{name}" in line
    assert files(tmp_path) == theirs


def test_a_truncated_or_missing_file_of_the_checkpoint(tmp_path, capsys):
    assert not cut_off(tmp_path, DISTILL, 6)
    for path in (tmp_path / "checkpoint/state.safetensors", next(tmp_path.rglob("block-*"))):
        sound = path.read_bytes()
        for kept, fault in ((0, "truncated"), (-9, "truncated"), (None, "missing")):
            path.unlink() if kept is None else path.write_bytes(sound[:kept])
            before = files(tmp_path)
            with pytest.raises(SystemExit, match="2"):
                train(tmp_path, *DISTILL)
            (line,) = capsys.readouterr().err.splitlines()
            assert line.startswith(f"error: cannot resume from {path}: the file is {fault}")
            assert line.endswith("start over in another output_dir")
            assert files(tmp_path) == before
        path.write_bytes(sound)


@pytest.fixture
def windows(monkeypatch):
    """Its rules for files. Returns a dict: for how many tries another program has a path open."""
    real = {name: getattr(os, name) for name in ("open", "fsync", "replace", "unlink")}
    held, refusals = {}, []

    def open_(path, flags, *more, **options):
        if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"] != "shutil":  # noqa: PTH112
            raise PermissionError(errno.EACCES, "Permission denied")
        return real["open"](path, flags, *more, **options)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")

    def unless_open(name):
        def call(*paths, **options):
            own = {one.path for one in psutil.Process().open_files()}
            mapped = Path("/proc/self/maps").read_text()
            for path in map(Path, paths):
                held[path] = held.get(path, 0) - 1
                if path.is_absolute() and (str(path) in own or f"{path}\n" in mapped):
                    refusals.append(path)
                if held[path] >= 0 or path in refusals:
                    raise PermissionError(errno.EACCES, "The file is in use")
            return real[name](*paths, **options)

        return call

    monkeypatch.setattr(run_folder, "FileLock", mock.Mock())  # it has other code for Windows
    monkeypatch.setattr(os, "open", open_)
    monkeypatch.setattr(os, "fsync", fsync)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, unless_open(name))
    monkeypatch.setattr("deepinv.files._PAUSES", [0] * 4)
    yield held
    assert not refusals


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("job", [DISTILL, [*INVERT, *TEACHER, "task=quantize"]], ids=["d", "q"])
def test_a_job_saves_and_resumes_under_the_rules_of_windows(job, windows, tmp_path, capsys):
    run, read, kept = tmp_path / "模型", checkpoint_files.CheckpointFiles.read_block, []
    assert not cut_off(run, job, 6)
    windows[run / "checkpoint/state.safetensors"] = 2  # a virus scanner
    windows[run / "grid.png"] = 1000  # a viewer
    output = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with (
        mock.patch.object(sys, "stdout", output),
        mock.patch.object(
            checkpoint_files.CheckpointFiles,
            "read_block",
            lambda *given: kept.append(read(*given)) or kept[-1],
        ),
    ):
        train(run, *job, "checkpoint_every=1")
    assert kept
    assert b"Resuming after step" in output.buffer.getvalue()
    assert summary(run)["verdict"]
    assert not list(run.rglob("*.partial"))
