"""What a job returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, error_context
from deepinv.files import Writer, checksum, replacing
from deepinv.images.folders import image_path, png_bytes, to_uint8
from deepinv.images.provenance import is_run
from deepinv.jobs.earlier_results import remove_leftovers
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord
from deepinv.reporting.report import Report
from deepinv.synthesis.engine import Wave


class ImageKeeper(Observer):
    """Collects on every rank the images that a job delivers."""

    def __init__(self) -> None:
        self.images, self.labels = torch.empty(0), torch.empty(0, dtype=torch.long)

    def on_start(self, record: JobRecord) -> None:
        self._ranks = record.context.world.host_group
        if record.image_set is not None:
            total, size = record.image_set.total, record.networks["model"].input_size
            self.images = torch.empty(total, *size, dtype=record.context.precision.dtype)
            self.labels = torch.empty(total, dtype=torch.long)

    def on_images(self, wave: Wave) -> None:
        local = wave.numbers, wave.images.cpu(), wave.labels
        for numbers, images, labels in all_gather_objects(local, self._ranks):
            self.images[numbers.start : numbers.stop] = images
            self.labels[numbers.start : numbers.stop] = labels


@dataclass(repr=False)
class Result:
    """A job's result, the same on every rank. Print it for a short summary.

    Attributes:
        plan: Every setting that the job ran with. After a dry run, there is nothing else.
        model: A module from RGB images in [0, 1], NCHW, to what the original returned. After
            ``quantize`` it runs the file in ONNX Runtime or LiteRT. Otherwise ``model.network`` is
            the bare PyTorch network.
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
    sources: list[Path] = field(default_factory=list)  # the files and folders that the job read
    has_dropped_images: bool = False  # whether only the job's observers got them

    @property
    def summary(self) -> dict[str, Any]:
        return self.report.summary if self.report else {}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the result's files, ``summary.json`` and ``report.html``, over any of those names.

        Other files of an earlier result in the folder are removed, unless you have changed them.
        It refuses a run folder, and to replace a file that the job read. It does not communicate,
        so one rank may call it, or all.
        """
        folder = Path(folder).expanduser()
        if self.has_dropped_images:
            raise UserError("with keep_images=False, the result has no images to save")
        if is_run(folder):
            raise UserError(f"{folder} is the run folder of another job. Choose another folder")
        names = self.save_files(folder)
        remove_leftovers(folder, keep=[*(folder / name for name in names), *self.sources])
        self.summary["checksums"] = {name: checksum(folder / name) for name in names}
        self.save_summary(folder)

    def _write(self, path: Path, writer: Writer) -> None:
        with error_context(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, self.rank) as draft:
            writer(draft)

    def _check_sources(self, folder: Path) -> None:
        for name in self.files:
            path = folder / name
            if path.exists() and any(path.samefile(x) for x in self.sources if x.exists()):
                raise UserError(f"saving would overwrite the source, {path}. Choose another folder")

    def save_files(self, folder: Path) -> list[str]:
        """All but the summary. Returns their names, apart from the report's."""
        report = self.report
        if report is None:
            raise UserError("a dry run has no result to save")
        self._check_sources(folder)
        names = []
        for number, (image, label) in enumerate(
            zip(self.images, self.labels.tolist(), strict=True)
        ):
            names.append(f"images/{image_path(number, label, self.classes)}")
            content = png_bytes(to_uint8(image))
            self._write(folder / names[-1], partial(Path.write_bytes, data=content))
        for name, writer in self.files.items():
            self._write(folder / name, writer)
        html = report.html()
        self._write(folder / "report.html", lambda path: path.write_text(html, "utf-8", "replace"))
        return [*names, *self.files]

    def save_summary(self, folder: Path) -> None:
        """It marks a folder as finished, so it comes last."""
        assert self.report is not None
        text = self.report.json()
        self._write(folder / "summary.json", lambda path: path.write_text(text, "utf-8"))

    def __repr__(self) -> str:
        return self.report.text() if self.report else "A dry run, which has only a plan."
