"""The run folder. Its format is described in docs/run-folder.md."""

import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from deepinv.errors import JobError

FORMAT_VERSION = 1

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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, path: Path | None, config: Mapping[str, Any]) -> "RunFolder":
        """Claim ``path``, or a new folder under ``outputs/``. Nothing is ever overwritten."""
        if path is None:
            path = Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
        for name in ("config.yaml", *_RESULTS):
            if (path / name).exists():
                raise JobError(
                    f"output_dir={path} already holds {name}. Choose another folder, or move "
                    "that one away"
                )
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Exclusive creation: of two jobs that start together, one fails here.
            with (path / "config.yaml").open("x", encoding="utf-8") as file:
                yaml.safe_dump(dict(config), file, sort_keys=False, allow_unicode=True)
        except OSError as error:
            raise JobError(f"cannot write to output_dir={path}: {error.strerror}") from error
        return cls(path.resolve())

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def read_metrics(self, most: int) -> list[dict[str, float]]:
        """About ``most`` evenly spaced rows, with the last and all that have an accuracy."""
        with (self.path / "metrics.jsonl").open(encoding="utf-8") as file:
            count = sum(1 for _ in file)
            file.seek(0)
            return [
                json.loads(line)
                for index, line in enumerate(file)
                if index % -(-count // most) == 0 or index == count - 1 or '"accuracy"' in line
            ]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2)
        (self.path / "summary.json").write_text(text + "\n", encoding="utf-8")
