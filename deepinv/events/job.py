"""A running job: what its stages tell it, and what it passes on to its observers."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.launch import World
from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.execution.state import Blob, State, Stateful
from deepinv.images.gallery import Gallery
from deepinv.models.image_model import ImageModel
from deepinv.options import Settings
from deepinv.torch_internals import pytree

Row = dict[str, float]
Progress = Callable[[str, Sequence[Any]], Iterable[Any]]
_MOST_ROWS, _MOST_UNCHECKED = 4000, 100


def silently(label: str, items: Sequence[Any]) -> Iterable[Any]:
    """The ``Progress`` that shows nothing."""
    return items


def not_finite(names: list[str], step: int, control: str = "") -> UserError:
    where = f" of the {control} control" if control else ""
    return UserError(
        f"{', '.join(names)} not finite at step {step}{where}. Lower the learning rates, or use a "
        "wider precision"
    )


class StepMetrics(NamedTuple):
    """This rank's values at a logged step, and any new images to show."""

    values: Mapping[str, Tensor | float]
    gallery: Gallery | None = None


class Observer:
    """Watches a job. Each event reaches every rank, in one order. Steps count from 1."""

    def on_plan(
        self, plan: Settings, resolve: Callable[[Settings], Settings], world: World
    ) -> Settings:
        """The plan to run. An observer that resumes a job returns that job's."""
        return plan

    def on_start(self, job: "Job") -> None:
        """Everything has been checked, and the work starts."""

    def on_state(self, name: str, part: Stateful) -> None:
        """``part`` has state that a resumed job needs. An observer may load it now."""

    def around_loop(self) -> AbstractContextManager[Any]:
        """A context for a stretch of work in which safe points come often."""
        return nullcontext()

    def on_step(self, row: Row | None, gallery: Gallery | None) -> None:
        """A step is done. If it is logged, ``row`` has its values, merged over the ranks."""

    def on_safe_point(self, step: int, *, ends_step: bool, force: bool) -> None:
        """All parts agree, after ``step`` steps. With ``force``, much work is at stake."""

    def on_progress(self, text: str, done: int, total: int) -> None:
        """So much of some work without steps is done on this rank. A mere message has no total."""

    def on_images(self, span: range, images: Tensor, labels: Tensor) -> None:
        """These images, in [0, 1], are part of the job's result."""

    def on_end(self) -> None:
        """The work is over, finished or not."""


@dataclass
class Job:
    """A job's length, how far it has come, and what it has logged.

    Its ``networks`` must behave the same when it resumes, and its ``inputs``, by argument, hold the
    same tensors. ``gaps`` are the last logged gaps per layer.
    """

    plan: Settings
    context: Context
    steps: int = 0
    observers: Sequence[Observer] = ()
    networks: Mapping[str, ImageModel] = field(default_factory=dict)
    inputs: Mapping[str, Iterable[Tensor]] = field(default_factory=dict)
    batch_size: float = 0
    done: int = 0
    resumed: bool = False
    rows: list[Row] = field(default_factory=list)
    gaps: dict[str, float] = field(default_factory=dict)
    gallery: Gallery | None = None

    def __post_init__(self) -> None:
        self._started = time.perf_counter()
        self._last_row = 0, self._started
        self._unchecked: list[tuple[int, str, list[str], Tensor]] = []

    @property
    def seconds(self) -> float:
        """Over all starts."""
        return time.perf_counter() - self._started

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self.observers:
                stack.callback(observer.on_end)
                observer.on_start(self)
            self._last_row = self.done, time.perf_counter()
            yield

    def track(self, name: str, part: Stateful) -> None:
        """Restore ``part`` if the job resumes, and save it in every checkpoint from now on."""
        for observer in self.observers:
            observer.on_state(name, part)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """A block with frequent safe points. A signal to stop waits for the next."""
        with ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.around_loop())
            yield

    def safe_point(
        self, step: int | None = None, *, ends_step: bool = True, force: bool = False
    ) -> None:
        """All parts agree after ``step`` steps, so a checkpoint may be taken, or must be."""
        if step is None:
            step, ends_step = self.done, False
        for observer in self.observers:
            observer.on_safe_point(step, ends_step=ends_step, force=force)

    def say(self, text: str, done: int = 0, total: int = 0) -> None:
        for observer in self.observers:
            observer.on_progress(text, done, total)

    def progress(self, label: str, items: Sequence[Any]) -> Iterator[Any]:
        """``items``, while the observers hear how many are done."""
        for done, item in enumerate(items):
            self.say(label, done, len(items))
            yield item
        if items:
            self.say(label, len(items), len(items))

    iterate = progress

    def apart(self, name: str) -> "Job | _Apart":
        """The progress of a control, whose state is saved under its ``name``."""
        return _Apart(self, name) if name else self

    def deliver(self, span: range, images: Tensor, labels: Tensor) -> None:
        """Hand over images that are part of the result. The job does not keep them."""
        for observer in self.observers:
            observer.on_images(span, images, labels)

    def losses(self, step: int, losses: Mapping[str, Tensor], control: str = "") -> None:
        """Note a step's terms. They are checked in bunches, so the host need not wait for them."""
        values = torch.stack([term.detach().double() for term in losses.values()])
        self._unchecked.append((step, control, list(losses), values))
        if len(self._unchecked) >= _MOST_UNCHECKED:
            self.check_losses()

    def check_losses(self) -> None:
        """Stop all ranks at the first step whose loss was not finite, naming the term."""
        steps, self._unchecked = self._unchecked, []
        if not steps:
            return
        flags = iter(torch.cat([values for *_, values in steps]).isfinite().tolist())
        own = [(i, name) for i, one in enumerate(steps) for name in one[2] if not next(flags)]
        if broken := set().union(*all_gather_objects(own, self.context.world.host_group)):
            first = min(broken)[0]
            names = sorted(f"loss/{name}" for index, name in broken if index == first)
            raise not_finite(names, *steps[first][:2])

    def step(self, step: int, metrics: Callable[[bool], StepMetrics], log: bool = False) -> None:
        """A step is done. ``metrics(True)`` also evaluates, and ``log`` asks for a row."""
        self.done, row, gallery = step, None, None
        evaluates = step % self.plan.eval.every == 0 or step == self.steps
        if log or evaluates or step == 1 or step % self.plan.log_every == 0:
            values, gallery = metrics(evaluates)
            self.check_losses()
            row = self._row({name: float(value) for name, value in values.items()})
            self.gaps = {name[4:]: gap for name, gap in row.items() if name.startswith("gap/")}
            self.gallery = gallery or self.gallery
            if len(self.rows) >= _MOST_ROWS:
                del self.rows[1::2]
            self.rows.append(row)
        for observer in self.observers:
            observer.on_step(row, gallery)

    def _row(self, own: Row) -> Row:
        """For each name, the mean over the ranks that report it."""
        ranks, step = all_gather_objects(own, self.context.world.host_group), self.done
        names = dict.fromkeys(name for rank in ranks for name in rank)
        reports = {name: [rank[name] for rank in ranks if name in rank] for name in names}
        if broken := [name for name, seen in reports.items() if not all(map(math.isfinite, seen))]:
            raise not_finite([name for name in broken if name.startswith("loss/")] or broken, step)
        row = {k: seen[0] if len(set(seen)) == 1 else fmean(seen) for k, seen in reports.items()}
        (before, then), self._last_row = self._last_row, (step, time.perf_counter())
        row["throughput/steps_per_second"] = rate = (step - before) / (self._last_row[1] - then)
        return {"step": step, **row, "throughput/images_per_second": rate * self.batch_size}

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
        name = self.plan.task.name
        self.gallery = state["gallery"] and Gallery.from_state(state["gallery"], name)
        if (now := self.context.precision.name) != (before := state["precision"]):
            warn(f"{setting('precision')}=auto was {before} so far, and is {now} on this hardware")


@dataclass
class _Renamed:
    """``part``, with a prefix on the names of its blocks."""

    part: Stateful
    prefix: str

    def state_dict(self) -> State:
        def renamed(block: Blob) -> Blob:
            return Blob(f"{self.prefix}-{block.name}", block.read)

        return pytree.tree_map_only(Blob, renamed, self.part.state_dict())

    def load_state_dict(self, state: State) -> None:
        self.part.load_state_dict(state)


class _Apart:
    """The progress of a control."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, name
        self.iterate, self.loop = job.iterate, job.loop

    def track(self, name: str, part: Stateful) -> None:
        self._job.track(f"{self._name} {name}", _Renamed(part, self._name))

    def safe_point(self, *, force: bool = False) -> None:
        self._job.safe_point(force=force)
