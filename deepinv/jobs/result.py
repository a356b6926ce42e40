"""What a job returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError, error_context
from deepinv.events.job import Job
from deepinv.files import replacing
from deepinv.images.folders import to_uint8, write_images
from deepinv.jobs.stage import Writer
from deepinv.reporting.report import Report


def class_folders(job: Job) -> tuple[str, ...] | None:
    """The classes whose folders the job's images go in. Only an inversion's are sorted so."""
    model = job.networks["model"]
    return model.classes if job.plan.task.name == "invert" and model.kind.has_classes else None


@dataclass(repr=False)
class Result:
    """A job's result, the same on every rank. Print it for a short summary.

    Attributes:
        plan: Every setting that the job ran with. After a dry run, there is nothing else.
        model: A module from RGB images in [0, 1], NCHW, to what the original returned. After
            ``quantize`` it runs the ONNX file in ONNX Runtime. Otherwise ``model.network`` is the
            bare PyTorch network.
        images, labels: Those that an inversion or a calibration made, in [0, 1] and on the CPU.
        summary: What ``summary.json`` holds.
    """

    plan: dict[str, Any]
    model: Any = None
    images: Tensor = field(default_factory=lambda: torch.empty(0))
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    report: Report | None = None
    files: Mapping[str, Writer] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None  # the folders that the images are saved in, if any
    rank: int = 0
    sources: list[Path] = field(default_factory=list)  # the files that the networks came from

    @property
    def summary(self) -> dict[str, Any]:
        return self.report.summary if self.report else {}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the result's files, ``summary.json`` and ``report.html``, over any of those names.

        It refuses to replace a file that a network came from. It does not communicate, so one rank
        may call it, or all.
        """
        folder = Path(folder).expanduser()
        self.save_files(folder)
        self.save_summary(folder)

    def _write(self, path: Path, writer: Writer) -> None:
        with error_context(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, self.rank) as draft:
            writer(draft)

    def save_files(self, folder: Path) -> None:
        if (report := self.report) is None:
            raise UserError("a dry run has no result to save")
        for path in (folder / name for name in self.files):
            if path.exists() and any(one.exists() and path.samefile(one) for one in self.sources):
                raise UserError(f"saving would overwrite the source, {path}. Choose another folder")
        write_images(folder / "images", to_uint8(self.images), self.labels, 0, self.classes)
        for name, writer in self.files.items():
            self._write(folder / name, writer)
        self._write(
            folder / "report.html", lambda x: x.write_text(report.html(), "utf-8", "replace")
        )

    def save_summary(self, folder: Path) -> None:
        """It marks a folder as finished, so it comes last."""
        if report := self.report:
            self._write(folder / "summary.json", lambda x: x.write_text(report.json(), "utf-8"))

    def __repr__(self) -> str:
        return self.report.text() if self.report else "A dry run, which has only a plan."
