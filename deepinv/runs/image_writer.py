"""The run folder's ``images/``, of which a new start checks the files that it builds on."""

from array import array
from pathlib import Path

import torch
from torch import Tensor

from deepinv.errors import UserError, error_context
from deepinv.events.job import Job, Observer
from deepinv.execution.state import State
from deepinv.files import checksum
from deepinv.images.folders import image_name, to_uint8, write_images
from deepinv.images.labels import folder_name
from deepinv.jobs.result import class_folders
from deepinv.options import CalibrateOptions, InvertOptions


class ImageWriter(Observer):
    """Writes the images that a job delivers, from rank 0. An inversion's go in class folders."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._checksums = folder, array("q")

    def on_start(self, job: Job) -> None:
        task, self._world, self._classes = job.plan.task, job.context.world, class_folders(job)
        self._count = task.images if isinstance(task, InvertOptions | CalibrateOptions) else 0
        if self._count:
            job.track("images", self)
            self._check(len(self._checksums))

    def state_dict(self) -> State:
        return {"checksums": torch.tensor(self._checksums, dtype=torch.long)}

    def load_state_dict(self, state: State) -> None:
        self._checksums = array("q", state["checksums"].tolist())

    def check_complete(self) -> None:
        if len(self._checksums) < self._count:
            self._check(self._count)

    def on_images(self, span: range, images: Tensor, labels: Tensor) -> None:
        if len(self._checksums) < span.start:  # a checkpoint of version 0.2 has no checksums
            self._check(span.start)
        added = [0] * len(span)
        with self._world.sync_errors():
            if self._world.is_main:
                write_images(self._folder, to_uint8(images), labels, span.start, self._classes)
                added = list(map(self._checksum, map(self._path, span, labels.tolist())))
        self._checksums[span.start :] = array("q", added)

    def _path(self, index: int, label: int) -> Path:
        place = folder_name(label, self._classes) if self._classes else ""
        return self._folder / place / image_name(index)

    def _checksum(self, path: Path) -> int:
        with error_context(f"cannot read {path}"):
            return checksum(path, path.parent.relative_to(self._folder).as_posix())

    def _check(self, count: int) -> None:
        """The first ``count`` images are there, and those with a checksum are as they were."""
        found = [0] * count
        with self._world.sync_errors():
            if self._world.is_main and count:
                paths = {path.name: path for path in self._folder.rglob("*.png")}
                for index in range(count):
                    if (path := paths.get(image_name(index))) is None:
                        raise self._refusal(f"{image_name(index)} is missing")
                    found[index] = self._checksum(path)
                    if index < len(self._checksums) and found[index] != self._checksums[index]:
                        raise self._refusal(f"{path.relative_to(self._folder)} has changed")
        self._checksums = array("q", found)

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"the job has made images in {self._folder}, of which {fault}. Put them back, or "
            "choose another output_dir"
        )
