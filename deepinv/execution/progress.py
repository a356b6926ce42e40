"""How an algorithm shows its progress, and lets whoever runs it take checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from deepinv.execution.state import Stateful

Item = TypeVar("Item")


class Progress(Protocol):
    """All that an algorithm knows of its job. Every rank must make the same calls."""

    def track(self, name: str, part: Stateful) -> None:
        """Restore ``part`` if the job resumes, and save it in every checkpoint from now on."""

    def iterate(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        """Yield ``items``, and show how many are done. The ranks may have different items."""

    def loop(self) -> AbstractContextManager[None]:
        """A block with frequent safe points, in which a signal to stop waits for the next one."""

    def safe_point(self, *, force: bool = False) -> None:
        """All tracked parts agree, so a checkpoint may be taken. With ``force``, it must be."""


class Silent:
    """The ``Progress`` that shows and saves nothing."""

    def track(self, name: str, part: Stateful) -> None:
        pass

    def iterate(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        return iter(items)

    def loop(self) -> AbstractContextManager[None]:
        return nullcontext()

    def safe_point(self, *, force: bool = False) -> None:
        pass
