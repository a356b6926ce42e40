"""Save a job at the points where its parts agree, and give a new start their state back."""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

from deepinv.distributed.collectives import collect_objects, largest, spread_object
from deepinv.distributed.launch import World
from deepinv.errors import JobError, blaming
from deepinv.run.checkpoint import Checkpoint, decode, encode
from deepinv.run.losses import LossWatch, not_finite
from deepinv.runtime.signals import Stopped, signals
from deepinv.runtime.state import Own, State, Stateful

_LONGEST_UNSAVED = 300  # seconds


class Keeper:
    """Every rank makes the same calls. Only rank 0 touches ``folder``."""

    def __init__(self, folder: Path, world: World, every: int) -> None:
        self._world, self._every, self._folder = world, every, folder
        self._files = Checkpoint(folder)
        self._parts: dict[str, Stateful] = {}
        self.losses = LossWatch(world.host_group)
        self._saved_at = time.monotonic()
        with world.together():
            found = self._files.read() if world.is_main else None
        found = spread_object(found, world.host_group)
        with blaming(f"cannot resume from {folder}"):
            text, tensors = found or ("{}", {})
            # What no part has claimed yet. It goes into new checkpoints as it is.
            self._waiting = decode(text, tensors, self._read_block)

    def _read_block(self, name: str) -> Tensor:
        with self._world.together():
            values = self._files.read_block(name) if self._world.is_main else None
        return spread_object(values, self._world.host_group)

    def saved(self, name: str) -> State | None:
        return self._waiting.get(name)

    def track(self, name: str, part: Stateful) -> None:
        """Give ``part`` what was saved under ``name``, if anything, and save it from now on."""
        self._parts[name] = part
        if name in self._waiting:
            with blaming(f"the checkpoint in {self._folder} does not fit the job's {name}"):
                part.load_state_dict(self._waiting.pop(name))

    def depend_on(self, setting: str, tensors: Iterable[Tensor]) -> None:
        """Refuse to go on with an input that has changed under the same name."""
        digest = hashlib.blake2b(digest_size=16)
        for tensor in tensors:
            digest.update(
                tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
        inputs = self._waiting.setdefault("inputs", {})
        if inputs.setdefault(setting, digest.hexdigest()) != digest.hexdigest():
            raise JobError(
                f"what {setting} holds has changed since the checkpoint in {self._folder}. Put it "
                "back, or choose another output_dir"
            )

    def point(self, step: int, *, ends_step: bool = True, force: bool = False) -> None:
        """All parts agree, after ``step`` steps. Save if it is time; stop on any rank's signal."""
        is_overdue = time.monotonic() - self._saved_at > _LONGEST_UNSAVED
        stop, is_overdue = largest([signals.received, is_overdue], self._world.host_group)  # type: ignore[assignment]
        if force or stop or is_overdue or (ends_step and step % self._every == 0):
            is_saved = self._save()
            if force and not is_saved:
                raise not_finite(["weights"], step)
            if stop:
                raise Stopped(stop, step if is_saved else None)

    def _save(self) -> bool:
        """Not if a weight is NaN. The next step's loss will then name the term."""
        self.losses.check()
        world, is_sound = self._world, True
        state = self._waiting | {name: part.state_dict() for name, part in self._parts.items()}
        own = [leaf.value for leaf in tree_leaves(state) if isinstance(leaf, Own)]
        own = tree_map_only(Tensor, lambda x: x.detach().cpu().clone(), own)
        columns: Any = zip(*collect_objects(own, world.host_group), strict=True)
        with world.together():
            if world.is_main:
                state = tree_map_only(Own, lambda _: list(next(columns)), state)
                if is_sound := not _has_nan(state):
                    self._files.write(*encode(state))
        self._saved_at = time.monotonic()
        return spread_object(is_sound, world.host_group)


def _has_nan(state: State) -> bool:
    """Among what an optimiser moves. A model's buffers may hold NaN on purpose."""
    leaves = ((path[-1], x) for path, x in tree_flatten_with_path(state)[0] if torch.is_tensor(x))
    return any(x.isnan().any() for last, x in leaves if getattr(last, "key", None) == "value")
