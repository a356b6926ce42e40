"""The run folder's ``images/``, which the ranks write in the background."""

import secrets
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects, broadcast_object, gather_objects
from deepinv.distributed.group import even_batches
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context
from deepinv.execution.state import State
from deepinv.files import checksum, checksum_of_bytes
from deepinv.images.folders import image_name, image_path, png_bytes, to_uint8, write_durably
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord
from deepinv.runs.checkpoint_manager import CheckpointManager
from deepinv.runs.migration import UNKNOWN_CHECKSUM
from deepinv.synthesis.engine import Wave

THREADS = 4  # on each rank. Most of their time is spent compressing, or waiting for the disk
_CHECKED_AT_ONCE = 4096  # files


class _File(NamedTuple):
    """An image's file, with its ``content`` if this rank cannot write it."""

    number: int
    path: str
    checksum: int
    content: bytes | None


def _is_shared(folder: Path, world: World) -> bool:
    """Whether this rank sees the ``folder`` of rank 0. Every rank must call this."""
    if world.group.size == 1:
        return True
    token = folder / f".{broadcast_object(secrets.token_hex(8), world.host_group)}.deepinv"
    with world.sync_errors(), error_context(f"cannot write to {folder}"):
        if world.is_main:
            token.touch()
    is_shared = token.exists()
    world.barrier()
    if world.is_main:
        token.unlink()
    return is_shared


class ImageWriter(Observer):
    """Writes the images that a job delivers. A new start checks the files that it builds on.

    Each rank writes its own. One that does not share rank 0's file system sends it the files.
    """

    def __init__(self, run_folder: Path, checkpoints: CheckpointManager) -> None:
        self._folder, self._checkpoints = run_folder / "images", checkpoints
        self._threads = ThreadPoolExecutor(THREADS)
        self._pending: list[Future[_File]] | None = None  # of the latest wave, until it is flushed
        self._checksums = array("q")  # of the images so far

    def on_start(self, record: JobRecord) -> None:
        self._world, self._image_set = record.context.world, record.image_set
        if self._image_set is not None:
            self._is_shared = _is_shared(self._folder.parent / "checkpoint", self._world)
            self._checkpoints.on_state("images", self)
            self._check_earlier_images()

    def on_images(self, wave: Wave) -> None:
        self._flush()  # so that no more than one wave waits in memory
        pixels, labels = to_uint8(wave.images).cpu(), wave.labels.tolist()
        self._pending = [
            self._threads.submit(self._write, *image)
            for image in zip(wave.numbers, pixels, labels, strict=True)
        ]

    def on_end(self) -> None:
        self._threads.shutdown()

    def _write(self, number: int, pixels: Tensor, label: int) -> _File:
        assert self._image_set is not None
        path, content = image_path(number, label, self._image_set.classes), png_bytes(pixels)
        file = _File(number, path, checksum_of_bytes(content, path), content)
        if not self._is_shared:
            return file
        write_durably(self._folder / path, content)
        return file._replace(content=None)

    def _flush(self) -> None:
        """Wait until the latest wave is on the disk. Every rank must call this."""
        if self._pending is None:
            return
        world, pending, self._pending = self._world, self._pending, None
        with world.sync_errors():
            files = [future.result() for future in pending]
        unwritten = [file for file in files if file.content is not None]
        received = gather_objects(unwritten, world.host_group)
        with world.sync_errors():
            for file in chain.from_iterable(received):
                write_durably(self._folder / file.path, file.content)
        by_rank = all_gather_objects([file.checksum for file in files], world.host_group)
        self._checksums.extend(chain.from_iterable(by_rank))

    def total_checksum(self) -> int | None:
        """The sum over all files, if the job has any. The last checkpoint has them all."""
        return sum(self._checksums) if self._checksums else None

    def state_dict(self) -> State:
        self._flush()
        return {"file_checksums": torch.from_numpy(np.array(self._checksums))}

    def load_state_dict(self, state: State) -> None:
        self._checksums = array("q", state["file_checksums"].tolist())

    def _check_earlier_images(self) -> None:
        """Refuse to go on unless those that the checkpoint counts on are as they were."""
        self._checksums = self._world.on_first_rank(self._checksums_on_disk)

    def _checksums_on_disk(self) -> "array[int]":
        paths = {path.name: path for path in self._folder.rglob("*.png")}

        def checked(number: int) -> int:
            if image_name(number) not in paths:
                raise self._refusal(f"{image_name(number)} is missing")
            path = paths[image_name(number)]
            name = path.relative_to(self._folder).as_posix()
            with error_context(f"cannot read {path}"):
                found = checksum(path, name)
            if self._checksums[number] not in (found, UNKNOWN_CHECKSUM):
                raise self._refusal(f"{name} has changed")
            return found

        found = array("q")
        for numbers in even_batches(len(self._checksums), _CHECKED_AT_ONCE):
            found.extend(self._threads.map(checked, numbers))
        return found

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"the job has made images in {self._folder}, of which {fault}. Put them back, or "
            "choose another output_dir"
        )
