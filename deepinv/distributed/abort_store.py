"""Notes between ranks that need no collective, on the launcher's key-value store."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from deepinv.errors import UserError

PATIENCE = timedelta(minutes=30)
_POLL = 0.02


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """A part of ``store`` that no earlier start has used. Every rank must call this.

    torchrun's store outlives a restart, with the addresses of the dead ranks in it, and its
    restart count can differ between machines. So rank 0 answers each rank's random greeting.
    """
    token, deadline = secrets.token_hex(8), time.monotonic() + PATIENCE.total_seconds()
    if rank:
        store.set(f"deepinv/greeting/{rank}", token)
        token = store.get(f"deepinv/answer/{token}").decode()
    own = dist.PrefixStore(f"deepinv/{token}", store)
    own.add("present", 1)
    while not rank and own.add("present", 0) < size:
        if time.monotonic() > deadline:
            raise UserError(f"only {own.add('present', 0)} of {size} ranks started in {PATIENCE}")
        for key in (f"deepinv/greeting/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"deepinv/answer/{store.get(key).decode()}", token)
        time.sleep(_POLL)
    return own


class AbortStore:
    """The store on which a failing rank tells the others to exit."""

    def __init__(self, store: Any, size: int) -> None:
        self._store, self._size, self._roll_calls = store, size, 0

    def barrier(self, seconds: float) -> bool:
        """Whether every rank makes this call within ``seconds``, and none has given up."""
        self._roll_calls += 1
        key, deadline = f"roll/{self._roll_calls}", time.monotonic() + seconds
        with suppress(RuntimeError):
            count = self._store.add(key, 1)
            while count < self._size and time.monotonic() < deadline:
                time.sleep(_POLL)
                count = self._store.add(key, 0)
            return count >= self._size and not self._store.check(["end"])
        return False

    def post(self, note: str) -> str:
        """Say why the job ends. The first note stands, and is returned."""
        with suppress(RuntimeError):
            return self._store.compare_set("end", "", note).decode()
        return note

    @contextmanager
    def watched(self, end: Callable[[str | None], None]) -> Iterator[None]:
        """On a thread, call ``end`` with any rank's note, or with None if the launcher is gone."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.5):
                try:
                    if self._store.check(["end"]):
                        end(self._store.get("end").decode())
                except RuntimeError:
                    if not done.wait(0.5):  # or its host has only been quicker to finish
                        end(None)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
