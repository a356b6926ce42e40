"""Tell which files are new in a tree of folders, at little cost while nothing changes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import listdir
from pathlib import Path, PurePosixPath

from deepinv.errors import UserError, warn
from deepinv.images.folders import is_visible, leads_up

# A folder is listed when its time of change moves. That misses a file in two cases.
_CLOCK_TICK = 2.0  # seconds in which a second change may get the same time, as on FAT
_LONGEST_UNLISTED = 30.0  # seconds. Some mounts of object stores never move a folder's time


@dataclass
class _Folder:
    """What was in it when it was last listed, and when to list it again in any case."""

    names: set[str] = field(default_factory=set)
    changed_at: int | None = None
    due: float = 0.0
    has_failed: bool = False


class Listing:
    """The visible files under ``root``. Their names are paths inside it, with slashes."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders = {"": _Folder()}  # by the prefix of their files' names

    def new_files(self) -> Iterator[str]:
        """Those that were not there at the last call."""
        prefixes = list(self._folders)
        while prefixes:
            prefix = prefixes.pop()
            place = self._root / prefix
            for name in filter(is_visible, self._new_names(prefix)):
                if not (place / name).is_dir():
                    yield prefix + name
                elif not leads_up(place, name):
                    self._folders[f"{prefix}{name}/"] = _Folder()
                    prefixes.append(f"{prefix}{name}/")

    def forget(self, name: str) -> None:
        """This file has gone, so one of its name is new, however soon it comes."""
        prefix = name.removesuffix(PurePosixPath(name).name)
        if prefix in self._folders:
            self._folders[prefix].names.discard(name.removeprefix(prefix))

    def _new_names(self, prefix: str) -> set[str]:
        folder, path, now = self._folders.get(prefix), self._root / prefix, time.monotonic()
        if folder is None:
            return set()
        try:
            changed_at = path.stat().st_mtime_ns
            has_changed = changed_at != folder.changed_at
            if not has_changed and now < folder.due:
                return set()
            names = set(listdir(path))  # noqa: PTH208
        except OSError as error:
            self._note_failure(prefix, error)
            return set()
        new = names - folder.names
        pause = _CLOCK_TICK if has_changed else _LONGEST_UNLISTED
        self._folders[prefix] = _Folder(names, changed_at, now + pause)
        return new

    def _note_failure(self, prefix: str, error: OSError) -> None:
        message = f"cannot read {self._root / prefix}: {error.strerror}"
        if not prefix:
            raise UserError(message) from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            del self._folders[prefix]
            self.forget(prefix.removesuffix("/"))
        elif not self._folders[prefix].has_failed:  # such as lost+found. It is tried again
            self._folders[prefix].has_failed = True
            warn(message)
