"""The files of a finished job, held in memory until they are saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from deepinv.errors import error_context
from deepinv.files import replacing
from deepinv.reporting.report import Report

Writer = Callable[[Path], object]


@dataclass(frozen=True)
class JobOutput:
    """A report, and by file name a function that writes each of the job's other files."""

    report: Report
    writers: Mapping[str, Writer]
    rank: int = 0

    def _write(self, path: Path, writer: Writer) -> None:
        with error_context(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, self.rank) as draft:
            writer(draft)

    def save_files(self, folder: Path) -> None:
        for name, writer in self.writers.items():
            self._write(folder / name, writer)
        self._write(
            folder / "report.html",
            lambda path: path.write_text(self.report.html(), "utf-8", "replace"),
        )

    def save_summary(self, folder: Path) -> None:
        """It marks a folder as finished, so it comes last."""
        self._write(
            folder / "summary.json", lambda path: path.write_text(self.report.json(), "utf-8")
        )
