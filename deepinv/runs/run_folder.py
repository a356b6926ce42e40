"""The run folder. Its format is described in docs/run-folder.md."""

import json
import math
import os
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from deepinv.errors import UserError, error_context
from deepinv.files import flush, replacing, write_text
from deepinv.privacy import without_secrets
from deepinv.runs.config import Config, parse
from deepinv.runs.config_diff import defaults_digest, differences, is_asked_for, on_saved_settings
from deepinv.runs.unused_settings import is_used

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
    "calibration.npy",
    "calibration.txt",
    "moments.safetensors",
    "ntk.safetensors",
    "student.safetensors",
    "student.pt2",
    "student.onnx",
    "model.safetensors",
    "checkpoint/state.safetensors",
    "checkpoint/finished.json",
)


def _saved_config(path: Path) -> Config | None:
    """That of the job in ``path``, if there is one. It must not hold anything else's results."""
    with error_context(f"cannot read output_dir={path}"):
        held = [name for name in ("config.yaml", *_RESULTS) if os.path.lexists(path / name)]
        is_ours = (path / _IDENTITY).exists() or {"config.yaml", "summary.json"} <= set(held)
        if not held and (path / _IDENTITY).exists() and "wandb_id" not in _identity(path):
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
        return parse(yaml.safe_load((path / "config.yaml").read_bytes()))


def _identity(path: Path) -> dict[str, Any]:
    with error_context(f"cannot read {path / _IDENTITY}"):
        return (
            dict(json.loads((path / _IDENTITY).read_bytes())) if (path / _IDENTITY).exists() else {}
        )


def _refuse(path: Path, changes: Iterable[str]) -> None:
    if text := ", ".join(changes):
        raise UserError(
            f"output_dir={path} holds a job with other settings: {text}. Set them back, or choose "
            "another folder"
        )


def resumed_config(config: Config, typed: Collection[str]) -> Config:
    """``config``, or the saved one of a job that began under other defaults.

    ``typed`` are the keys in the command. Any other job in ``output_dir`` is refused.
    """
    path = config.output_dir
    assert path is not None
    if (saved := _saved_config(path)) is None or not (changes := differences(saved, config)):
        return config
    is_current = _identity(path).get("defaults") == defaults_digest()
    _refuse(path, (text for key, text in changes.items() if is_current or is_asked_for(key, typed)))
    # A null leaves a value to the recipe, so it names no other one.
    shown = [text for key, text in changes.items() if is_used(key, saved) and "=null " not in text]
    print(
        "Keeping the settings that the job began with"
        + (f", in place of {', '.join(shown)}." if shown else ".")
    )
    return on_saved_settings(saved, config)


def is_finished(config: Config) -> bool:
    """Whether ``output_dir`` holds this job, finished. Any other job there is refused."""
    path = config.output_dir
    assert path is not None
    if (saved := _saved_config(path)) is not None:
        _refuse(path, differences(saved, config).values())
    return saved is not None and (path / "summary.json").exists()


def read_summary(path: Path) -> dict[str, Any]:
    with error_context(f"cannot read {path / 'summary.json'}"):
        return json.loads((path / "summary.json").read_bytes())


def _step_of(line: bytes) -> float:
    """That of a row of metrics, or infinity if the row is damaged."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class RunFolder:
    """The lock, settings and metrics of one job. Only rank 0 uses it."""

    def __init__(self, path: Path) -> None:
        self.path, self._metrics = path, path / "metrics.jsonl"

    @contextmanager
    def claimed(self, config: Config) -> Iterator[str]:
        """Hold the folder against other jobs, and yield the text of its ``config.yaml``."""
        is_finished(config)  # before anything is made in somebody's folder
        lock = FileLock(self.path / _LOCK)
        try:
            (self.path / "checkpoint").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout as error:
            raise UserError(f"output_dir={self.path} is in use by another job") from error
        except (OSError, NotImplementedError) as error:
            raise UserError(f"cannot write to output_dir={self.path}: {error}") from error
        try:
            if is_finished(config):
                raise UserError(f"another job has just finished in output_dir={self.path}")
            if not (identity := _identity(self.path)):
                wandb_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
                identity = {"wandb_id": wandb_id, "defaults": defaults_digest()}
                write_text(self.path / _IDENTITY, json.dumps(identity))
            with error_context(f"cannot read {self.path / _IDENTITY}"):
                self.wandb_id = str(identity["wandb_id"])
            settings = without_secrets(config.model_dump(mode="json", by_alias=True))
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            write_text(self.path / "config.yaml", text)
            yield text
        finally:
            lock.release()

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with error_context(f"cannot write {self._metrics}"), self._metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def flush_metrics(self) -> None:
        with error_context(f"cannot write {self._metrics}"):
            flush(self._metrics)

    def drop_metrics_after(self, step: int) -> int:
        """Drop the rows of steps that will be done again, and damaged ones. Count the others."""
        with error_context(f"cannot rewrite {self._metrics}"):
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
