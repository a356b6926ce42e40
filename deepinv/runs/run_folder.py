"""The run folder. Its format is described in docs/run-folder.md."""

import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from deepinv.errors import UserError, error_context
from deepinv.files import flush, replacing, write_text
from deepinv.privacy import without_secrets
from deepinv.version import __version__

_IDENTITY, _LOCK = "checkpoint/run.json", "checkpoint/lock"
_LOCK_PATIENCE = 3  # seconds, for the ranks of a killed job to notice

_RESULTS = (
    "summary.json",
    "metrics.jsonl",
    "grid.png",
    "report.html",
    "images",
    "controls",
    "model.onnx",
    "model.tflite",
    "calibration.npy",
    "calibration.txt",
    "moments.safetensors",
    "monitor.safetensors",
    "alarms.jsonl",
    "unreadable.jsonl",
    "ntk.safetensors",
    "student.safetensors",
    "student.pt2",
    "student.onnx",
    "model.safetensors",
    "checkpoint/state.safetensors",
    "checkpoint/finished.json",
)


class SavedJob(NamedTuple):
    """The job that a folder holds. ``settings`` are the contents of its ``config.yaml``."""

    settings: dict[str, Any]
    is_same_version: bool
    is_finished: bool


def flush_metrics(folder: Path) -> None:
    """Put the rows on the disk, before a checkpoint counts on them."""
    with error_context(f"cannot write {folder / 'metrics.jsonl'}"):
        flush(folder / "metrics.jsonl")


def _step_of(line: bytes) -> float:
    """That of a row of metrics, or infinity if the row is damaged."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class RunFolder:
    """The lock, settings and metrics of one job. Only rank 0 uses it."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._metrics = self.path / "metrics.jsonl"

    def _read_json(self, name: str) -> dict[str, Any]:
        with error_context(f"cannot read {(path := self.path / name)}"):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def read_summary(self) -> dict[str, Any]:
        return self._read_json("summary.json")

    def saved_job(self) -> SavedJob | None:
        """The folder must not hold the results of anything else."""
        path = self.path
        with error_context(f"cannot read output_dir={path}"):
            held = [name for name in ("config.yaml", *_RESULTS) if os.path.lexists(path / name)]
            has_identity = (path / _IDENTITY).exists()
            is_ours = has_identity or {"config.yaml", "summary.json"} <= set(held)
            if not held and has_identity and "wandb_id" not in self._read_json(_IDENTITY):
                held = [_IDENTITY]
            elif not is_ours and (path / _LOCK).exists() and (path / _LOCK).stat().st_size:
                held.append(_LOCK)  # locking would empty it
        if not held:
            return None
        if not is_ours or "config.yaml" not in held:
            raise UserError(
                f"output_dir={path} already holds {held[0]}, and nothing to resume from. Choose "
                "another folder, or move that one away"
            )
        with error_context(f"cannot read {path / 'config.yaml'}"):
            settings = dict(yaml.safe_load((path / "config.yaml").read_bytes()))
        is_same_version = self._read_json(_IDENTITY).get("version") == __version__
        return SavedJob(settings, is_same_version, bool(self.read_summary()))

    @contextmanager
    def claimed(self, settings: dict[str, Any], saved: SavedJob | None) -> Iterator[None]:
        """Hold the folder against other jobs, and write ``config.yaml``. It held ``saved``."""
        lock = FileLock(self.path / _LOCK)
        try:
            (self.path / "checkpoint").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout as error:
            raise UserError(f"output_dir={self.path} is in use by another job") from error
        except (OSError, NotImplementedError) as error:
            raise UserError(f"cannot write to output_dir={self.path}: {error}") from error
        try:
            if self.saved_job() != saved:
                raise UserError(f"another job has just run in output_dir={self.path}")
            if not (identity := self._read_json(_IDENTITY)):
                wandb_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
                identity = {"wandb_id": wandb_id, "version": __version__}
                write_text(self.path / _IDENTITY, json.dumps(identity))
            with error_context(f"cannot read {self.path / _IDENTITY}"):
                self.wandb_id, self.settings = str(identity["wandb_id"]), without_secrets(settings)
            text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
            write_text(self.path / "config.yaml", text)
            yield
        finally:
            lock.release()

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with error_context(f"cannot write {self._metrics}"), self._metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def reopen_after(self, step: int) -> int:
        """Drop any summary, the rows of later steps, and damaged rows. Count the other rows."""
        with error_context(f"cannot rewrite {self._metrics}"):
            (self.path / "summary.json").unlink(missing_ok=True)
            self._metrics.touch()
            lines = self._metrics.read_bytes().splitlines(keepends=True)
        kept = [line for line in lines if _step_of(line) <= step]
        if kept != lines:
            with replacing(self._metrics) as draft:
                draft.write_bytes(b"".join(kept))
        return len(kept)

    def metrics_from(self, step: int) -> Iterator[dict[str, float]]:
        with self._metrics.open("rb") as file:
            yield from (json.loads(line) for line in file if step <= _step_of(line) < math.inf)

    def read_metrics(self, most: int) -> list[dict[str, float]]:
        """About ``most`` evenly spaced rows, with the last and all that have an accuracy."""
        with self._metrics.open(encoding="utf-8") as file:
            count = sum(1 for _ in file)
            file.seek(0)
            return [
                json.loads(line)
                for index, line in enumerate(file)
                if index % -(-count // most) == 0 or index == count - 1 or '"accuracy"' in line
            ]
