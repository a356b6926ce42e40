"""Save a job at the points where its parts agree, and give a new start their state back."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_reduce_max, broadcast_object, gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import error_context
from deepinv.execution.optimizer import WEIGHT_KEY
from deepinv.execution.state import Blob, PerRank, State, Stateful
from deepinv.files import Writer, replacing
from deepinv.jobs.loss_check import not_finite
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord, Steps
from deepinv.runs.checkpoint_files import STATE, CheckpointFiles, decode, encode
from deepinv.runs.migration import migrated_state
from deepinv.runs.run_folder import flush_metrics
from deepinv.runs.signals import Stopped, signals
from deepinv.torch_internals import pytree

_LONGEST_UNSAVED = 300  # seconds
_WORK_PER_SAVE = 100  # automatic saves are at least so many times their own duration apart
_USUAL_STEPS = 100
# During short steps, the ranks ask each other whether to stop about this often.
_SECONDS_BETWEEN_POLLS = 0.5
_MOST_STEPS_BETWEEN_POLLS = 25


class CheckpointManager(Observer):
    """Writes checkpoints, and restores each part from the last. Only rank 0 touches ``folder``.

    It saves after ``every`` steps. With ``auto``, it skips saves that would slow the job by 1%.
    """

    def __init__(self, folder: Path, every: int | Literal["auto"]) -> None:
        self._every, self._folder = every, folder
        self._cost = 0.0  # of the last save, in seconds
        self._files = CheckpointFiles(folder)
        self._parts: dict[str, Stateful] = {}
        self._published: list[Callable[[], Mapping[str, Writer]]] = []
        self._poll_every = 1  # steps
        self._unpolled = 0  # steps

    def exists(self) -> bool:
        return (self._folder / STATE).exists()

    def open(self, record: JobRecord) -> None:
        """Read the last checkpoint, once the folder is claimed."""
        self._world = world = record.context.world
        self._record = record
        self._saved_at = self._polled_at = time.monotonic()
        with world.sync_errors():
            found = self._files.read() if world.is_main else None
            self._files.check_blocks()
        text, tensors = broadcast_object(found, world.host_group) or ("{}", {})
        with error_context(f"cannot resume from {self._folder}"):
            # What no part has claimed yet goes into new checkpoints as it is.
            self._unclaimed = migrated_state(decode(text, tensors, self._read_block), record.plan)

    def around_loop(self) -> AbstractContextManager[Any]:
        self._poll_every = 1
        return signals.deferred()

    def on_end(self) -> None:
        self._files.close()

    def _read_block(self, name: str) -> Tensor:
        return self._world.on_first_rank(lambda: self._files.read_block(name))

    def on_state(self, name: str, part: Stateful) -> None:
        """Give ``part`` what was saved under ``name``, if anything, and save it from now on."""
        self._parts[name] = part
        if name in self._unclaimed:
            with error_context(f"the checkpoint in {self._folder} does not fit the job's {name}"):
                part.load_state_dict(self._unclaimed.pop(name))

    def on_files(self, changed: Callable[[], Mapping[str, Writer]]) -> None:
        self._published.append(changed)

    def _write_published(self) -> None:
        for changed in self._published:
            for name, write in changed().items():
                with replacing(self._folder.parent / name) as draft:
                    write(draft)

    def on_block(self, block: Blob) -> None:
        with self._world.sync_errors():
            if self._world.is_main:
                self._files.write_ahead(block)

    def _is_due(self, ends_period: bool) -> bool:
        """By this rank's clock, and by whether the usual number of steps is complete."""
        unsaved = time.monotonic() - self._saved_at
        is_affordable = unsaved >= _WORK_PER_SAVE * self._cost
        if is_affordable and unsaved > _LONGEST_UNSAVED:
            return True
        return ends_period and (is_affordable or self._every != "auto")

    def _steps_until_next_poll(self) -> int:
        """By how long the steps since the last one took."""
        seconds_each = (time.monotonic() - self._polled_at) / self._unpolled
        fitting = int(_SECONDS_BETWEEN_POLLS / max(seconds_each, 1e-6))
        return max(1, min(fitting, 2 * self._poll_every, _MOST_STEPS_BETWEEN_POLLS))

    def on_safe_point(self, steps: Steps | None, *, force: bool) -> None:
        """Save if rank 0 finds that it is time, and stop on any rank's signal."""
        world = self._world
        period = _USUAL_STEPS if self._every == "auto" else self._every
        ends_period = steps is not None and steps.completes(period)
        self._unpolled += 1
        is_ordinary_step = steps is not None and not ends_period
        if is_ordinary_step and world.group.size > 1 and self._unpolled < self._poll_every:
            return
        is_due = world.is_main and self._is_due(ends_period)
        interval = self._steps_until_next_poll() if world.is_main and steps else 1
        local_votes = [signals.received, int(is_due), interval]
        stop_signal, must_save, self._poll_every = all_reduce_max(local_votes, world.host_group)
        self._unpolled, self._polled_at = 0, time.monotonic()
        if force or stop_signal or must_save:
            is_saved = self._save()
            if force and not is_saved:
                raise not_finite(["weights"], self._record.done)
            if stop_signal:
                raise Stopped(stop_signal, self._record.done if is_saved else None)

    def _save(self) -> bool:
        """Write a checkpoint, unless a weight is NaN: the next loss will then name the term."""
        self._record.losses.check()
        began = time.monotonic()
        world, is_sound = self._world, True
        state = self._unclaimed | {name: part.state_dict() for name, part in self._parts.items()}
        state = _with_values_of_all_ranks(state, world.host_group)
        with world.sync_errors():
            if world.is_main:
                flush_metrics(self._folder.parent)
                is_sound = not _has_nan(state)
                if is_sound:
                    self._files.write(*encode(state))
                    self._write_published()
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began
        return broadcast_object(is_sound, world.host_group)


def _with_values_of_all_ranks(state: State, ranks: Group) -> State:
    """On rank 0, ``state`` with a list in the place of each ``PerRank``. All ranks call this."""
    leaves, structure = pytree.tree_flatten(state)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, PerRank)]
    local = [leaves[index].value for index in places]
    local = pytree.tree_map_only(Tensor, lambda x: x.detach().cpu().clone(), local)
    by_rank = gather_objects(local, ranks)
    for position, index in enumerate(places):
        leaves[index] = [values[position] for values in by_rank]
    return pytree.tree_unflatten(leaves, structure)


def _has_nan(state: State) -> bool:
    """Whether an optimiser's weights hold NaN. A model's buffers may do so on purpose."""
    for path, leaf in pytree.tree_flatten_with_path(state)[0]:
        is_weight = torch.is_tensor(leaf) and getattr(path[-1], "key", None) == WEIGHT_KEY
        if is_weight and leaf.isnan().any():
            return True
    return False
