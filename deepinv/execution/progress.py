"""How an algorithm shows its progress, and lets whoever runs it take checkpoints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from torch import Tensor

from deepinv.execution.state import Blob, Stateful

Item = TypeVar("Item")
Metrics = Mapping[str, Tensor | float]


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


class StepProgress(Progress, Protocol):
    """The same for an algorithm that takes many short steps."""

    def step(
        self,
        losses: Mapping[str, Tensor],
        metrics: Callable[[], Metrics],
        *,
        images: int,
        count: int = 1,
        log: bool = False,
    ) -> None:
        """A step on this rank's ``images`` is done, and all tracked parts agree.

        The ``losses`` are checked later, many steps at a time, so that the host need not wait for
        them. ``metrics`` is called only if the step is logged, which ``log`` asks for. Work that
        is done side by side may ``count`` as several of the job's steps.
        """

    def check_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Stop now if these losses of the coming step, or those of an earlier, are not finite."""

    def write_ahead(self, block: Blob) -> None:
        """Start to save a ``block`` that later states will name. Only rank 0 needs its values."""


class Silent:
    """The ``StepProgress`` that shows, checks and saves nothing."""

    def track(self, name: str, part: Stateful) -> None:
        pass

    def iterate(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        return iter(items)

    def loop(self) -> AbstractContextManager[None]:
        return nullcontext()

    def safe_point(self, *, force: bool = False) -> None:
        pass

    def step(
        self,
        losses: Mapping[str, Tensor],
        metrics: Callable[[], Metrics],
        *,
        images: int,
        count: int = 1,
        log: bool = False,
    ) -> None:
        pass

    def check_losses(self, losses: Mapping[str, Tensor]) -> None:
        pass

    def write_ahead(self, block: Blob) -> None:
        pass
