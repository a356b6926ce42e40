"""A running job as its stages and their algorithms see it. It passes their events on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from deepinv.execution.progress import Item, Metrics
from deepinv.execution.state import Blob, State, Stateful
from deepinv.files import Writer
from deepinv.images.gallery import Gallery
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord, Steps
from deepinv.synthesis.engine import Wave
from deepinv.torch_internals import pytree


@dataclass
class _Prefixed:
    """The state of ``part``, with each ``Blob`` renamed so that its name is unique in the job."""

    part: Stateful
    rename: Callable[[Blob], Blob]

    def state_dict(self) -> State:
        return pytree.tree_map_only(Blob, self.rename, self.part.state_dict())

    def load_state_dict(self, state: State) -> None:
        self.part.load_state_dict(state)


@dataclass(frozen=True)
class Job:
    """A ``StepProgress`` that keeps the ``record`` and tells the ``observers``.

    Attributes:
        prefix: The words before the names of the parts that it tracks.
        control: The name of the control that this work is for, if any.
        counts_steps: Whether its steps are the job's, and are logged.
        is_saved: Whether checkpoints hold the parts that it tracks.
    """

    record: JobRecord
    observers: Sequence[Observer] = ()
    prefix: tuple[str, ...] = ()
    control: str = ""
    counts_steps: bool = True
    is_saved: bool = True

    def uncounted(self, *prefix: str) -> "Job":
        """This job, for work whose steps are not counted or logged.

        The parts that the work tracks are saved under ``prefix``.
        """
        return replace(self, prefix=(*self.prefix, *prefix), counts_steps=False)

    def without_checkpoints(self) -> "Job":
        """This job, for uncounted work that no checkpoint holds, so that a resumed job repeats it.

        The job can still stop during that work, and save its other parts.
        """
        return replace(self.uncounted(), is_saved=False)

    def for_control(self, name: str) -> "Job":
        """This job, for the uncounted work of the control ``name``."""
        return replace(self.uncounted(name), control=name)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self.observers:
                stack.callback(observer.on_end)
                observer.on_start(self.record)
            self.record.restart_throughput()
            yield

    def _renamed(self, block: Blob) -> Blob:
        return Blob("-".join([*self.prefix, block.name]), block.read)

    def track(self, name: str, part: Stateful) -> None:
        """Restore ``part`` if the job is resumed, and save it in every checkpoint from now on."""
        if not self.is_saved:
            return
        for observer in self.observers:
            observer.on_state(" ".join([*self.prefix, name]), _Prefixed(part, self._renamed))

    def publish(self, changed: Callable[[], Mapping[str, Writer]]) -> None:
        """Keep results current in the run folder: rank 0 asks for them after each checkpoint."""
        for observer in self.observers:
            observer.on_files(changed)

    def write_ahead(self, block: Blob) -> None:
        """Write ``block`` now, before the checkpoint that will refer to it."""
        if not self.is_saved:
            return
        for observer in self.observers:
            observer.on_block(self._renamed(block))

    @contextmanager
    def loop(self) -> Iterator[None]:
        """A block in which a signal stops the job only at the next safe point."""
        with ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.around_loop())
            yield

    def safe_point(self, *, force: bool = False) -> None:
        """A point at which the job may save or stop. ``force`` saves. Every rank must call this."""
        for observer in self.observers:
            observer.on_safe_point(None, force=force and self.is_saved)

    def say(self, text: str) -> None:
        for observer in self.observers:
            observer.on_message(text)

    def iterate(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        def report(done: int) -> None:
            for observer in self.observers:
                observer.on_progress(label, done, len(items))

        for done, item in enumerate(items):
            report(done)
            yield item
        if items:
            report(len(items))

    def deliver(self, wave: Wave) -> None:
        """Hand over images that are part of the result. The job does not keep them."""
        for observer in self.observers:
            observer.on_images(wave)

    def show(self, gallery: Gallery | None) -> None:
        """Attach these images to the next row that is logged, and to the report."""
        if gallery is not None and self.counts_steps:
            self.record.show(gallery)

    def synthetic_gallery(self, classes: tuple[str, ...]) -> Gallery:
        """Show the gallery that a synthesis fills: that of an earlier start, or a new one."""
        gallery = self.record.gallery or Gallery(classes, is_synthetic=True)
        self.show(gallery)
        return gallery

    def check_losses(self, losses: Mapping[str, Tensor]) -> None:
        self.record.losses.add(self.record.done + 1, losses, self.control)
        self.record.losses.check()

    def is_evaluated(self) -> bool:
        """Whether the step that is being logged should be scored on real images too."""
        record = self.record
        return record.done % record.plan.eval.every == 0 or record.done == record.steps

    def step(
        self,
        losses: Mapping[str, Tensor],
        metrics: Callable[[], Metrics],
        *,
        images: int,
        count: int = 1,
        log: bool = False,
    ) -> None:
        record = self.record
        record.losses.add(record.done + 1, losses, self.control)
        steps = Steps(record.done, 0)
        if self.counts_steps and count:
            steps = record.advance(count, images)
            self.announce(steps, metrics, log=log)
        for observer in self.observers:
            observer.on_safe_point(steps, force=False)

    def announce(self, steps: Steps, metrics: Callable[[], Metrics], *, log: bool) -> None:
        """Tell the observers of the job's latest ``steps``, with a row if one is due."""
        record, plan = self.record, self.record.plan
        is_first = steps.done == steps.number
        is_last = steps.done == record.steps
        is_due = steps.completes(plan.log_every) or steps.completes(plan.eval.every)
        row = gallery = None
        if log or is_due or is_first or is_last:
            row = record.log(metrics())
            gallery = record.take_new_gallery()
        for observer in self.observers:
            observer.on_step(steps, row, gallery)
