"""Long pieces of work, each of which one rank does alone while the job can still stop and save."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import UserError
from deepinv.execution.progress import Item, Metrics, Progress, Silent, StepProgress
from deepinv.jobs.loss_check import LossCheck

Value = TypeVar("Value")

_SECONDS_BETWEEN_MEETINGS = 2.0  # at each, the ranks wait for the slowest to end its step


class _Status(NamedTuple):
    """What a rank tells the others at a meeting."""

    is_busy: bool
    failure: str | None = None


class _LoneProgress(Silent):
    """The progress of one rank's work. It saves nothing of that work.

    The ranks have different numbers of safe points, so they meet by the clock. Each meeting is a
    safe point of the ``job``.
    """

    def __init__(self, job: Progress, ranks: Group) -> None:
        self._job = job
        self._ranks = ranks
        self._met_at = time.monotonic()
        self._steps = 0
        self.losses = LossCheck(Group())
        self.is_in_meeting = False

    def meet(self, status: _Status) -> bool:
        """Exchange statuses, let the job save or stop, and return whether any rank is still busy.

        An error in here is raised on all ranks.
        """
        self.is_in_meeting = True
        statuses = all_gather_objects(status, self._ranks)
        for other in statuses:
            if other.failure is not None:
                raise UserError(other.failure)
        self._job.safe_point()
        self.is_in_meeting = False
        self._met_at = time.monotonic()
        return any(other.is_busy for other in statuses)

    def iterate(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        return self._job.iterate(label, items)

    def safe_point(self, *, force: bool = False) -> None:
        if time.monotonic() - self._met_at >= _SECONDS_BETWEEN_MEETINGS:
            self.meet(_Status(is_busy=True))

    def step(
        self,
        losses: Mapping[str, Tensor],
        metrics: Callable[[], Metrics],
        *,
        images: int,
        count: int = 1,
        log: bool = False,
    ) -> None:
        self._steps += count
        self.losses.add(self._steps, losses)
        self.safe_point()


def side_by_side(
    work: Callable[[Item, StepProgress], Value], items: Sequence[Item], job: Progress, ranks: Group
) -> list[Value]:
    """The result of ``work`` for each of the ``items``, of which every rank takes at most one.

    Every rank must call this, inside ``job.loop()``. The work must not communicate, and should
    report often to the progress that it gets. If it fails on one rank, it ends on all.
    """
    assert len(items) <= ranks.size
    progress = _LoneProgress(job, ranks)
    try:
        results = [work(item, progress) for item in items[ranks.rank :: ranks.size]]
        progress.losses.check()
    except UserError as error:
        if not progress.is_in_meeting:  # or the other ranks know of the error already
            progress.meet(_Status(is_busy=False, failure=str(error)))
        raise
    while progress.meet(_Status(is_busy=False)):  # until the last rank has finished
        pass
    return [result for of_rank in all_gather_objects(results, ranks) for result in of_rank]
