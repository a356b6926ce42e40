"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

from deepinv.events.job import Job, Observer, Row
from deepinv.images.gallery import Gallery

_SHOWN = {
    "loss": "loss {:.4f}",
    "batch_fidelity": "batch fidelity {:.0f}",
    "accuracy": "accuracy {:.2f}%",
}
_SECONDS_BETWEEN_LINES = 20


class ProgressBar(Observer):
    """Writes to ``stream``, on rank 0. The bar is text, so a notebook needs no widgets for it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._bar: Any = None
        self._phase: Any = None
        self._latest: Row = {}

    def on_start(self, job: Job) -> None:
        self._steps = job.steps
        if job.context.world.is_main:
            disable = False if "ipykernel" in sys.modules else None  # None: unless on a terminal
            self._bar = tqdm(
                desc=job.plan.task.name,
                total=job.steps,
                initial=job.done,
                unit="step",
                file=self._stream,
                disable=disable,
            )

    def on_step(self, row: Row | None, gallery: Gallery | None) -> None:
        if self._bar is not None:
            self._bar.update()
        if self._bar is None or row is None:
            return
        # A bar keeps the last accuracy in view, while a line shows only what is new.
        self._latest = shown = row if self._bar.disable else self._latest | row
        text = "  ".join(form.format(shown[name]) for name, form in _SHOWN.items() if name in shown)
        if self._bar.disable:
            speed = f"{row['throughput/images_per_second']:.0f} images/s"
            self._write(f"step {row['step']}/{self._steps}  {text}  {speed}")
        else:
            self._bar.set_postfix_str(text)

    def _write(self, text: str) -> None:
        self._bar.write(text, self._stream)
        self._stream.flush()

    def on_progress(self, text: str, done: int, total: int) -> None:
        if self._bar is None:
            return
        if not total:
            self._write(text)
            return
        if not done:
            hidden = self._bar.disable
            self._phase = tqdm(
                desc=text, total=total, leave=False, file=self._stream, disable=hidden
            )
            self._next_line, self._started = 0.0, time.monotonic()
        self._phase.update(done > 0)
        if done == total:
            self._phase.close()
        elif self._phase.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            left = done and (time.monotonic() - self._started) * (total - done) / done
            self._write(f"{text}: {done}/{total}" + f", about {left:.0f} s left" * (done > 0))

    def on_end(self) -> None:
        if self._bar is not None:
            self._bar.close()
