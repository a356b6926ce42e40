"""A folder in which images keep arriving: which are whole, and which have been read."""

import hashlib
import math
import os
import stat
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from deepinv.errors import warn
from deepinv.execution.state import State
from deepinv.images.folders import is_image
from deepinv.images.listing import Listing
from deepinv.images.shards import is_shard

_SETTLING = 1.0  # seconds for which a file must stay as it is, before it is read
_PATIENCE = 10.0  # seconds for which a writer may pause, before its file counts as unreadable
_SHORTEST_PAUSE = 0.25  # seconds between two looks at the folder
# The least pause after a look, in units of its CPU time. It bounds the cost of a huge folder.
_PAUSE_AFTER_NEWS = 5
_PAUSE_WHEN_IDLE = 25

_Signature = tuple[int, int, int]  # the times of a file's last write and last change, and its size


class _NameSet:
    """Names as hashes of eight bytes. Two of a hundred million collide once in 3,700 such sets."""

    def __init__(self) -> None:
        self.hashes = np.empty(0, np.int64)  # sorted

    @staticmethod
    def _hash(name: str) -> int:
        digest = hashlib.blake2b(os.fsencode(name), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def __contains__(self, name: str) -> bool:
        value = self._hash(name)
        index = self.hashes.searchsorted(value)
        return bool(index < len(self.hashes) and self.hashes[index] == value)

    def add(self, names: Sequence[str]) -> None:
        values = np.array(sorted(map(self._hash, names)), np.int64)
        self.hashes = np.insert(self.hashes, self.hashes.searchsorted(values), values)


@dataclass
class _Arrival:
    """A file that has had this ``signature`` ``since`` some time, and is read when ``due``."""

    signature: _Signature | None = None
    since: float = 0.0
    due: float = math.inf


class Inbox:
    """Hands out each name under ``folder`` until it has been read once. It changes no file.

    A file is handed out when it has stopped changing. If it then fails to decode, its writer may
    only have paused, so it gets another try later, and another after each change.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._listing = folder, Listing(folder)
        self._read = _NameSet()
        self._waiting: dict[str, _Arrival] = {}
        self._ready: deque[str] = deque()
        self._handed_out: dict[str, _Arrival] = {}  # those that are ready, or are being read
        self._next_look = 0.0
        self._has_seen_a_shard = False

    @property
    def backlog(self) -> int:
        """The number of whole files that wait for their turn."""
        return len(self._ready)

    def take(self, count: int, *, wait: bool) -> list[str]:
        """Up to ``count`` names, the oldest first. With ``wait`` it may pause briefly for some."""
        if wait and not self._ready:
            time.sleep(_SHORTEST_PAUSE)
        if time.monotonic() >= self._next_look:
            started = time.thread_time()
            self._look()
            factor = _PAUSE_AFTER_NEWS if self._is_busy() else _PAUSE_WHEN_IDLE
            pause = max(_SHORTEST_PAUSE, factor * (time.thread_time() - started))
            self._next_look = time.monotonic() + pause
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def _is_busy(self) -> bool:
        return bool(self._ready) or any(file.due < math.inf for file in self._waiting.values())

    def _signature(self, name: str) -> _Signature | None:
        """``None`` if it is gone, or is no ordinary file."""
        try:
            status = (self._folder / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:  # reading it will fail too, and name the cause
            return 0, 0, 0
        if not stat.S_ISREG(status.st_mode):
            return None
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size

    def _note(self, name: str) -> None:
        path = PurePosixPath(name)
        if is_image(path):
            if name not in self._read and name not in self._handed_out:
                self._waiting.setdefault(name, _Arrival())
        elif is_shard(path) and not self._has_seen_a_shard:
            self._has_seen_a_shard = True
            warn(f"a followed folder takes image files, so shards such as {name} are not read")

    def _look(self) -> None:
        for name in self._listing.new_files():
            self._note(name)
        whole = []
        for name, file in list(self._waiting.items()):
            signature, now = self._signature(name), time.monotonic()
            if signature is None:
                del self._waiting[name]
                self._listing.forget(name)
            elif signature != file.signature:
                self._waiting[name] = _Arrival(signature, since=now, due=now + _SETTLING)
            elif now >= file.due:
                self._handed_out[name] = self._waiting.pop(name)
                whole.append((signature[0], name))
        self._ready.extend(name for _, name in sorted(whole))

    def settle(self, names: Sequence[str], failures: Mapping[str, str]) -> dict[str, str]:
        """Note that ``names`` were tried. Returns those ``failures`` that count as unreadable."""
        unreadable, now = {}, time.monotonic()
        for name in names:
            file = self._handed_out.pop(name)
            if name not in failures:
                continue
            self._waiting[name], signature = file, self._signature(name)
            has_rested = signature == file.signature and now >= file.since + _PATIENCE
            if has_rested or signature is None:
                file.due, unreadable[name] = math.inf, failures[name]
            else:
                file.due = file.since + _PATIENCE
        read = [name for name in names if name not in failures]
        if read:
            self._read.add(read)
        return unreadable

    def state_dict(self) -> State:
        return {"read": torch.from_numpy(self._read.hashes)}

    def load_state_dict(self, state: State) -> None:
        self._read.hashes = state["read"].numpy()
