"""SIGTERM and Ctrl-C, which wait for a step to end where the job can then save."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def is_first_on_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


class Stopped(BaseException):
    """The exception for a signal that stops the job.

    ``saved`` is the step of the checkpoint that all ranks made on stopping, if they did.
    """

    def __init__(self, number: int, saved: int | None = None) -> None:
        where = "" if saved is None else f", and saved at step {saved}"
        super().__init__(f"stopped by {signal.Signals(number).name}{where}")
        self.number, self.saved = number, saved


class _Signals:
    received = 0
    has_interrupted = False  # whether ``Stopped`` was raised in the middle of other code
    _deferring = _exiting = False

    def _handle(self, number: int, _: object) -> None:
        if self._exiting:
            if is_first_on_machine():
                print(Stopped(number), file=sys.stderr, flush=True)
            os._exit(128 + number)
        earlier, self.received = self.received, number
        # A scheduler and torchrun may each send SIGTERM, so only a second Ctrl-C insists.
        if earlier == number == signal.SIGINT or not (earlier or self._deferring):
            self.has_interrupted = True
            raise Stopped(number)

    @contextmanager
    def handled(self) -> Iterator[None]:
        self.received, self.has_interrupted = 0, False
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def exiting(self) -> Iterator[None]:
        """In this block a signal ends the process. Native modules cannot unwind an import."""
        self._exiting = True
        try:
            yield
        finally:
            self._exiting = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In this block a signal is only noted in ``received``."""
        was_deferring, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = was_deferring
        if self.received and not was_deferring:
            raise Stopped(self.received)


signals = _Signals()
