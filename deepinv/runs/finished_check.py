"""Check a finished folder against the job's inputs and its own files, in place of the work."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deepinv.callbacks.base import Callback, Job
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, warn
from deepinv.execution.state import Stateful
from deepinv.files import checksum, write_text
from deepinv.runs.checkpoint_files import CheckpointFiles
from deepinv.runs.input_check import InputCheck
from deepinv.runs.run_folder import read_summary

_RECORD = "checkpoint/finished.json"


class AlreadyFinished(Exception):
    """Ends a job whose folder holds its results."""


def _checksum(path: Path) -> int | None:
    """Of a file, or of the PNG files in a folder."""
    if path.is_dir():
        return sum(checksum(x, x.relative_to(path).as_posix()) for x in path.rglob("[0-9]*.png"))
    return checksum(path) if path.exists() else None


def write_record(folder: Path, inputs: InputCheck, results: Iterable[str]) -> None:
    """Note what the job was made from, and the checksums of its ``results``."""
    with error_context(f"cannot read the results in {folder}"):
        files = {name: _checksum(folder / name) for name in results if (folder / name).exists()}
    record = {"fingerprints": inputs.saved, "scoring": inputs.scoring, "files": files}
    write_text(folder / _RECORD, json.dumps(record))


def _read_record(folder: Path) -> dict[str, Any]:
    """Version 0.2 wrote none, and kept its digests in the checkpoint."""
    with error_context(f"cannot read {folder / _RECORD}"):
        if (folder / _RECORD).exists():
            return dict(json.loads((folder / _RECORD).read_bytes()))
    found = CheckpointFiles(folder / "checkpoint").read()
    state = json.loads(found[0]) if found else {}
    return {name: state[name] for name in state.keys() & {"inputs", "fingerprints"}}


class FinishedCheck(Callback):
    """Gives ``inputs`` the record of ``folder``, and raises ``AlreadyFinished`` if all fits."""

    def __init__(self, folder: Path, inputs: InputCheck) -> None:
        self._folder, self._inputs = folder, inputs

    def on_setup(self, job: Job) -> None:
        world = job.context.world
        with world.sync_errors():
            record = _read_record(self._folder) if world.is_main else None
        self._record: dict[str, Any] = broadcast_object(record, world.host_group)

    def on_state(self, name: str, part: Stateful) -> None:
        if name in self._record:
            part.load_state_dict(self._record[name])

    def on_start(self, job: Job) -> None:
        with job.context.world.sync_errors():
            if job.context.world.is_main:
                self._check_files()
        if not self._record:
            warn("the folder has no checkpoint, so nothing tells whether an input has changed")
        elif self._record.get("scoring", self._inputs.scoring) != self._inputs.scoring:
            warn(
                "eval.data, eval.holdout or eval.metric has changed since the result was scored. "
                "Delete summary.json to score it again"
            )
        raise AlreadyFinished

    def _check_files(self) -> None:
        read_summary(self._folder)
        for name, expected in self._record.get("files", {}).items():
            with error_context(f"cannot read {self._folder / name}"):
                found = _checksum(self._folder / name)
            if found != expected:
                remedy = "delete summary.json to write it again from the checkpoint"
                raise UserError(
                    f"the job in {self._folder} is finished, but {name} "
                    f"{'is missing' if found is None else 'has changed'}. Put it back, or "
                    f"{'choose another output_dir' if name == 'images' else remedy}"
                )
