"""The events of a running job, and the record of how far it has come."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from deepinv.errors import setting, warn
from deepinv.execution.context import Context
from deepinv.execution.state import State, Stateful
from deepinv.images.gallery import Gallery
from deepinv.models.image_model import ImageModel

Row = dict[str, float]
Networks = Mapping[str, ImageModel | None]
Progress = Callable[[str, Sequence[Any]], Iterable[Any]]


def silently(label: str, items: Sequence[Any]) -> Iterable[Any]:
    """The ``Progress`` that shows nothing."""
    return items


class StepMetrics(NamedTuple):
    """This rank's values at a logged step, and any new images to show."""

    values: Mapping[str, Tensor | float]
    gallery: Gallery | None = None


class Callback:
    """Watches a job. Each event reaches every rank, in one order. Steps count from 1."""

    def on_setup(self, job: "Job") -> None:
        """All arguments have been checked, and no work is done yet."""

    def on_state(self, name: str, part: Stateful) -> None:
        """``part`` has state that a resumed job needs. A callback may load it now."""

    def on_start(self, job: "Job") -> None:
        """The work starts, after step ``job.done``."""

    def around_loop(self) -> AbstractContextManager[Any]:
        """A context for a stretch of work in which safe points come often."""
        return nullcontext()

    def on_losses(self, step: int, losses: Mapping[str, Tensor], control: str = "") -> None:
        """These terms were computed for ``step``, of the job or of its named control."""

    def on_step(self, step: int, metrics: Callable[[bool], StepMetrics], log: bool = False) -> None:
        """A step is done. ``metrics(True)`` also evaluates, and ``log`` asks for a row."""

    def on_sync(self) -> None:
        """The host is about to wait for the device, so reading values costs nothing more."""

    def on_metrics(self, row: Row, gallery: Gallery | None) -> None:
        """A step was logged, with values that are merged over the ranks."""

    def on_safe_point(self, step: int, *, ends_step: bool = True, force: bool = False) -> None:
        """All parts agree, after ``step`` steps. With ``force``, much work is at stake."""

    def on_save(self) -> None:
        """A checkpoint is about to be written."""

    def on_message(self, text: str) -> None:
        """Work begins that has no steps."""

    def on_progress(self, label: str, done: int, total: int) -> None:
        """So much of such work is done on this rank. Ranks may differ in how often they say so."""

    def on_end(self) -> None:
        """The work is over, finished or not."""


class CallbackList(Callback):
    """Sends each event to several callbacks, in order."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = list(callbacks)
        for event in dir(Callback):
            if event.startswith("on_"):
                setattr(self, event, self._sender(event))

    def _sender(self, event: str) -> Callable[..., None]:
        def send(*args: Any, **kwargs: Any) -> None:
            for callback in self._callbacks:
                getattr(callback, event)(*args, **kwargs)

        return send

    @contextmanager
    def around_loop(self) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(callback.around_loop())
            yield


@dataclass
class Job:
    """A job's length, how far it has come, and what it has logged.

    ``inputs`` holds, by argument, the tensors that must be the same when it resumes, and
    ``networks`` the models that must behave the same. ``gaps`` are the last logged gaps per layer,
    and ``settings`` is the text that its report shows.
    """

    name: str
    steps: int
    batch_size: float
    context: Context
    callbacks: Callback
    inputs: Mapping[str, Iterable[Tensor]]
    settings: str = ""
    done: int = 0
    resumed: bool = False
    rows: list[Row] = field(default_factory=list)
    gaps: dict[str, float] = field(default_factory=dict)
    gallery: Gallery | None = None
    networks: Networks = field(default_factory=dict)
    _started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        """Over all starts."""
        return time.perf_counter() - self._started

    def progress(self, label: str, items: Sequence[Any]) -> Iterator[Any]:
        """``items``, while the callbacks hear how many are done."""
        for done, item in enumerate(items):
            self.callbacks.on_progress(label, done, len(items))
            yield item
        self.callbacks.on_progress(label, len(items), len(items))

    @contextmanager
    def running(self) -> Iterator["Job"]:
        try:
            self.callbacks.on_setup(self)
            self.callbacks.on_state("reporter", self)
            self.callbacks.on_start(self)
            yield self
        finally:
            self.callbacks.on_end()

    def state_dict(self) -> State:
        return {
            "done": self.done,
            "seconds": self.seconds,
            "precision": self.context.precision.name,
            "gaps": self.gaps,
            "gallery": self.gallery.state_dict() if self.gallery else None,
        }

    def load_state_dict(self, state: State) -> None:
        self.done, self.gaps, self.resumed = state["done"], state["gaps"], True
        self._started = time.perf_counter() - state["seconds"]
        self.gallery = state["gallery"] and Gallery.from_state(state["gallery"], self.name)
        if (now := self.context.precision.name) != (before := state["precision"]):
            warn(f"{setting('precision')}=auto was {before} so far, and is {now} on this hardware")
