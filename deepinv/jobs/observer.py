"""What watches a job without shaping its result."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from deepinv.execution.state import Blob, Stateful
from deepinv.files import Writer
from deepinv.images.gallery import Gallery
from deepinv.jobs.record import JobRecord, Row, Steps
from deepinv.jobs.settings import Settings
from deepinv.synthesis.engine import Wave

if TYPE_CHECKING:
    from deepinv.jobs.plan import Planner


class Observer:
    """Each event reaches every rank, in one order. Steps count from 1."""

    def on_plan(self, plan: Settings, planner: "Planner") -> Settings:
        """The plan to run. An observer that resumes a job returns that job's."""
        return plan

    def on_start(self, record: JobRecord) -> None:
        """Everything has been checked, and the work starts."""

    def on_state(self, name: str, part: Stateful) -> None:
        """``part`` has state that a resumed job needs. An observer may load it now."""

    def on_files(self, changed: Callable[[], Mapping[str, Writer]]) -> None:
        """At a safe point, ``changed`` gives the results that differ since it was last called."""

    def on_block(self, block: Blob) -> None:
        """Later states will name ``block``, which can be read only now, and only on rank 0."""

    def around_loop(self) -> AbstractContextManager[object]:
        """A context for a stretch of work in which safe points come often."""
        return nullcontext()

    def on_step(self, steps: Steps, row: Row | None, gallery: Gallery | None) -> None:
        """The job's ``steps`` are done. If they are logged, ``row`` has the values of all ranks."""

    def on_safe_point(self, steps: Steps | None, *, force: bool) -> None:
        """All parts agree, at the end of a step or elsewhere. With ``force``, a save is due."""

    def on_message(self, text: str) -> None:
        """Something that the user should know."""

    def on_progress(self, label: str, done: int, total: int) -> None:
        """So much of some work that has no steps is done on this rank."""

    def on_images(self, wave: Wave) -> None:
        """These images are part of the job's result. Each rank hears of its own."""

    def on_end(self) -> None:
        """The work is over, finished or not."""
