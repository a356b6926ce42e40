"""The run folder. Its format is described in docs/run-folder.md."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from deepinv.config import Config, parse
from deepinv.errors import JobError, blaming
from deepinv.run.files import flush, write_text
from deepinv.run.sameness import differences

FORMAT_VERSION = 1

_IDENTITY = "checkpoint/run.json"
_LOCK_PATIENCE = 3  # seconds, for the ranks of a killed job to notice

_RESULTS = (
    "summary.json",
    "metrics.jsonl",
    "grid.png",
    "report.html",
    "images",
    "controls",
    "model.onnx",
    "moments.safetensors",
    "ntk.safetensors",
    "student.safetensors",
    "student.pt2",
    "model.safetensors",
)


def is_finished(config: Config) -> bool:
    """Whether ``output_dir`` holds this job, finished. It must not hold anything else's results."""
    path = config.output_dir
    assert path is not None
    with blaming(f"cannot read output_dir={path}"):
        held = [name for name in ("config.yaml", *_RESULTS) if (path / name).exists()]
        is_ours = (path / _IDENTITY).exists() or {"config.yaml", "summary.json"} <= set(held)
    if not held:
        return False
    if not is_ours or "config.yaml" not in held:
        raise JobError(
            f"output_dir={path} already holds {held[0]}, and nothing to resume from. Choose "
            "another folder, or move that one away"
        )
    with blaming(f"cannot read {path / 'config.yaml'}"):
        saved = parse(yaml.safe_load((path / "config.yaml").read_bytes()))
    if changes := differences(saved, config):
        raise JobError(
            f"output_dir={path} holds a job with other settings: {', '.join(changes)}. Set them "
            "back, or choose another folder"
        )
    return "summary.json" in held


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._metrics = path, path / "metrics.jsonl"

    @contextmanager
    def claimed(self, config: Config) -> Iterator[str]:
        """Hold the folder against other jobs, and yield the id of its wandb run."""
        is_finished(config)  # before anything is made in somebody's folder
        lock = FileLock(self.path / "checkpoint" / "lock")
        try:
            (self.path / "checkpoint").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout as error:
            raise JobError(f"output_dir={self.path} is in use by another job") from error
        except (OSError, NotImplementedError) as error:
            raise JobError(f"cannot write to output_dir={self.path}: {error}") from error
        try:
            if is_finished(config):
                raise JobError(f"another job has just finished in output_dir={self.path}")
            if not (identity := self.path / _IDENTITY).exists():
                given = os.environ.get("WANDB_RUN_ID")
                write_text(identity, json.dumps({"wandb_id": given or secrets.token_hex(6)}))
            with blaming(f"cannot read {identity}"):
                wandb_id = str(json.loads(identity.read_bytes())["wandb_id"])
            settings = config.model_dump(mode="json", by_alias=True)
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            write_text(self.path / "config.yaml", text)
            yield wandb_id
        finally:
            lock.release()

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with blaming(f"cannot write {self._metrics}"), self._metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def flush_metrics(self) -> None:
        with blaming(f"cannot write {self._metrics}"):
            flush(self._metrics)

    def drop_metrics_after(self, step: int) -> None:
        """Those steps will be done again. A line that was cut short goes too."""
        with blaming(f"cannot rewrite {self._metrics}"), self._metrics.open("a+b") as file:
            file.seek(0)
            kept = takewhile(lambda x: x.endswith(b"}\n") and json.loads(x)["step"] <= step, file)
            file.truncate(sum(map(len, kept)))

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

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """It marks the job as finished, so the other results must be on the disk first."""
        for path in (*self.path.iterdir(), *self.path.glob("controls/*/*")):
            if path.is_file():
                flush(path)
        text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2)
        write_text(self.path / "summary.json", text + "\n")
