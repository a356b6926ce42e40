"""The files that a stream of images has skipped, and the point at which they are too many."""

import json
import math
from collections.abc import Iterable, Mapping

from deepinv.errors import UserError, setting, warn
from deepinv.execution.state import State

_WARNINGS = 20  # files that each start names on the console. The run folder lists them all
_FIRST_FILES = 1000  # early on the share is taken of so many, since bad files often lie together
_FEW_FILES = 5  # never too many, as long as most files can be read


class UnreadableFiles:
    """By name, why each file was skipped. Every rank must make the same calls.

    ``max_share`` of all files may be unreadable. ``argument`` is the setting that names the data.
    """

    def __init__(self, argument: str, max_share: float) -> None:
        self.causes: dict[str, str] = {}
        self._argument, self._max_share = argument, max_share
        self._warnings = 0

    def __len__(self) -> int:
        return len(self.causes)

    def add(self, causes: Mapping[str, str]) -> None:
        for name, cause in causes.items():
            if name not in self.causes and self._warnings < _WARNINGS:
                self._warnings += 1
                warn(f"skipped a file of {setting(self._argument)}: {cause}")
            self.causes[name] = cause

    def remove(self, names: Iterable[str]) -> None:
        """These have been read after all."""
        for name in names:
            self.causes.pop(name, None)

    def check_so_far(self, images: int) -> None:
        """Refuse to go on if they are too many, beside the ``images`` that have been read."""
        if len(self) > math.ceil(self._max_share * max(images + len(self), _FIRST_FILES)):
            raise self._refusal(images)

    def check_in_the_end(self, images: int) -> None:
        if not images and not self.causes:
            raise UserError(f"{setting(self._argument)} holds no images")
        are_few = self._max_share > 0 and len(self) <= min(_FEW_FILES, images)
        if not images or not (are_few or len(self) <= self._max_share * (images + len(self))):
            raise self._refusal(images)

    def _refusal(self, images: int) -> UserError:
        return UserError(
            f"{len(self):,} of {images + len(self):,} files of {setting(self._argument)} are "
            f"unreadable. Mend them, or raise {setting('max_unreadable')} above "
            f"{self._max_share}. The first: {next(iter(self.causes.values()))}"
        )

    def lines(self) -> list[str]:
        """One of JSON for each file."""
        return [
            json.dumps({"of": self._argument, "file": name, "cause": cause})
            for name, cause in self.causes.items()
        ]

    def state_dict(self) -> State:
        return {"causes": json.dumps(self.causes)}  # one value is quicker to save than many

    def load_state_dict(self, state: State) -> None:
        self.causes = json.loads(state["causes"])
