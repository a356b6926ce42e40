"""The run folder's ``images/``, of which a new start checks the files that it builds on."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from deepinv.callbacks.base import Job
from deepinv.errors import UserError, error_context
from deepinv.execution.state import State
from deepinv.files import checksum
from deepinv.images.folders import image_name, to_uint8, write_images
from deepinv.images.labels import folder_name
from deepinv.synthesis.inversion import Inversion


class ImageWriter:
    """Writes from rank 0: with ``classes``, into a folder for each. Every rank makes each call."""

    def __init__(self, folder: Path, classes: Sequence[str] | None, job: Job) -> None:
        self._folder, self._classes, self._world = folder, classes, job.context.world
        self._job, self._checksums = job, array("q")
        job.callbacks.on_state("images", self)

    def state_dict(self) -> State:
        return {"checksums": torch.tensor(self._checksums, dtype=torch.long)}

    def load_state_dict(self, state: State) -> None:
        self._checksums = array("q", state["checksums"].tolist())

    def fill(self, inversion: Inversion, count: int) -> None:
        """Run ``inversion`` until all its ``count`` images are in the folder."""
        self._check(len(self._checksums))
        inversion.run(self._job, lambda span, batch: self.write(span, batch.images, batch.labels))
        if len(self._checksums) < count:
            self._check(count)

    def write(self, span: range, images: Tensor, labels: Tensor) -> None:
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
