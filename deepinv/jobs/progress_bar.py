"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

from deepinv.images.gallery import Gallery
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord, Row, Steps

_SHOWN = {
    "loss": "loss {:.4f}",
    "batch_fidelity": "batch fidelity {:.0f}",
    "accuracy": "accuracy {:.2f}%",
    "throughput/images_per_second": "{:,.0f} images/s",
}
_SECONDS_BETWEEN_LINES = 20


def _time_left(started: float, done: int, left: int) -> str:
    return f"{tqdm.format_interval((time.monotonic() - started) * left / done)} left"


class ProgressBar(Observer):
    """Writes to ``stream``, on rank 0. The bar is text, so a notebook needs no widgets for it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._draws_bars = "ipykernel" in sys.modules or stream.isatty()
        self._bar: Any = None
        self._phase: Any = None
        self._latest: Row = {}
        self._first_step: tuple[float, int] | None = None  # of this start: its end, and its number

    def on_start(self, record: JobRecord) -> None:
        self._steps = record.steps
        if record.context.world.is_main:
            has_steps_to_count = record.steps != 1
            self._bar = tqdm(
                desc=record.plan.task.name,
                total=record.steps,
                initial=record.done,
                unit="step",
                file=self._stream,
                disable=not (self._draws_bars and has_steps_to_count),
            )

    def on_step(self, steps: Steps, row: Row | None, gallery: Gallery | None) -> None:
        if self._bar is None:
            return
        self._bar.update(steps.number)
        self._first_step = self._first_step or (time.monotonic(), steps.done)
        if row is None or self._steps == 1 or steps.is_closing:
            return
        # A bar keeps the last accuracy in view, while a line shows only what is new.
        self._latest = row if self._bar.disable else self._latest | row
        parts = [
            form.format(self._latest[name]) for name, form in _SHOWN.items() if name in self._latest
        ]
        if not self._bar.disable:
            self._bar.set_postfix_str("  ".join(parts))
            return
        started, first = self._first_step
        position = f"step {steps.done}"
        if self._steps is not None:
            position += f"/{self._steps}"
            if first < steps.done < self._steps:
                parts.append(_time_left(started, steps.done - first, self._steps - steps.done))
        self.on_message("  ".join([position, *parts]))

    def on_message(self, text: str) -> None:
        if self._bar is not None:
            self._bar.write(text, self._stream)
            self._stream.flush()

    def on_progress(self, label: str, done: int, total: int) -> None:
        if self._bar is None:
            return
        if done == 0:
            self._phase = tqdm(
                desc=label,
                total=total,
                leave=False,
                file=self._stream,
                disable=not self._draws_bars,
            )
            self._next_line, self._phase_started = 0.0, time.monotonic()
        else:
            self._phase.update()
        if done == total:
            self._phase.close()
        elif self._phase.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            left = f", {_time_left(self._phase_started, done, total - done)}" if done else ""
            self.on_message(f"{label}: {done}/{total}{left}")

    def on_end(self) -> None:
        if self._bar is not None:
            self._bar.close()
