"""Save a job at the points where its parts agree, and give a new start their state back."""

import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_reduce_max, broadcast_object, gather_objects
from deepinv.errors import error_context
from deepinv.events.job import Job, Observer, not_finite
from deepinv.execution.state import PerRank, State, Stateful
from deepinv.runs.checkpoint_files import STATE, CheckpointFiles, decode, encode
from deepinv.runs.migration import migrated_state
from deepinv.runs.run_folder import flush_metrics
from deepinv.runs.signals import Stopped, signals
from deepinv.torch_internals import pytree

_LONGEST_UNSAVED = 300  # seconds, unless a save takes longer than _BRIEF_SAVE
_WORK_PER_SAVE = 100  # the least time between two saves, in units of the time of the first
_BRIEF_SAVE = _LONGEST_UNSAVED / _WORK_PER_SAVE
_USUAL_STEPS = 100


class CheckpointManager(Observer):
    """Writes checkpoints, and restores each part from the last. Only rank 0 touches ``folder``.

    It saves after ``every`` steps. With ``auto``, it skips saves that would slow the job by 1%.
    """

    def __init__(self, folder: Path, every: int | Literal["auto"]) -> None:
        self._every, self._folder = every, folder
        self._cost = 0.0  # of the last save, in seconds
        self._files = CheckpointFiles(folder)
        self._parts: dict[str, Stateful] = {}

    def exists(self) -> bool:
        return (self._folder / STATE).exists()

    def open(self, job: Job) -> None:
        """Read the last checkpoint, once the folder is claimed."""
        self._world = world = job.context.world
        self._job, self._saved_at = job, time.monotonic()
        with world.sync_errors():
            found = self._files.read() if world.is_main else None
            self._files.check_blocks()
        text, tensors = broadcast_object(found, world.host_group) or ("{}", {})
        with error_context(f"cannot resume from {self._folder}"):
            # What no part has claimed yet. It goes into new checkpoints as it is.
            self._waiting = migrated_state(decode(text, tensors, self._read_block))

    def around_loop(self) -> AbstractContextManager[Any]:
        return signals.deferred()

    def _read_block(self, name: str) -> Tensor:
        with self._world.sync_errors():
            values = self._files.read_block(name) if self._world.is_main else None
        return broadcast_object(values, self._world.host_group)

    def on_state(self, name: str, part: Stateful) -> None:
        """Give ``part`` what was saved under ``name``, if anything, and save it from now on."""
        self._parts[name] = part
        if name in self._waiting:
            with error_context(f"the checkpoint in {self._folder} does not fit the job's {name}"):
                part.load_state_dict(self._waiting.pop(name))

    def _is_due(self, step: int | None) -> bool:
        """By this rank's clock. ``step`` is the one that has just ended, if any."""
        unsaved = time.monotonic() - self._saved_at
        if unsaved > _LONGEST_UNSAVED * max(1, self._cost / _BRIEF_SAVE):
            return True
        if step is None:
            return False
        if self._every == "auto":
            return step % _USUAL_STEPS == 0 and unsaved >= _WORK_PER_SAVE * self._cost
        return step % self._every == 0

    def on_safe_point(self, step: int, *, ends_step: bool, force: bool) -> None:
        """Save if rank 0 finds that it is time, and stop on any rank's signal."""
        is_due = self._world.is_main and self._is_due(step if ends_step else None)
        stop, is_due = all_reduce_max([signals.received, is_due], self._world.host_group)  # type: ignore[assignment]
        if force or stop or is_due:
            is_saved = self._save()
            if force and not is_saved:
                raise not_finite(["weights"], step)
            if stop:
                raise Stopped(stop, step if is_saved else None)

    def _save(self) -> bool:
        """Write a checkpoint, unless a weight is NaN: the next loss will then name the term."""
        self._job.check_losses()
        began = time.monotonic()
        world, is_sound = self._world, True
        state = self._waiting | {name: part.state_dict() for name, part in self._parts.items()}
        own = [leaf.value for leaf in pytree.tree_leaves(state) if isinstance(leaf, PerRank)]
        own = pytree.tree_map_only(Tensor, lambda x: x.detach().cpu().clone(), own)
        columns: Any = zip(*gather_objects(own, world.host_group), strict=True)
        with world.sync_errors():
            if world.is_main:
                flush_metrics(self._folder.parent)
                state = pytree.tree_map_only(PerRank, lambda _: list(next(columns)), state)
                if is_sound := not _has_nan(state):
                    self._files.write(*encode(state))
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began
        return broadcast_object(is_sound, world.host_group)


def _has_nan(state: State) -> bool:
    """Whether an optimiser's weights hold NaN. A model's buffers may do so on purpose."""
    leaves = (
        (path[-1], x) for path, x in pytree.tree_flatten_with_path(state)[0] if torch.is_tensor(x)
    )
    return any(x.isnan().any() for last, x in leaves if getattr(last, "key", None) == "value")
