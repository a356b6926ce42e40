"""Standard output and error that show no secret, and never end a job by failing."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any, TextIO

from deepinv.privacy import masked


class _Stream:
    """``stream``, until a write fails, as on a closed pipe or a full disk. Then text is dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or StringIO()  # None if the process began with it closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            # The descriptor is replaced, since Python flushes it once more at exit.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"  # on Windows, a pipe's has few characters
        shown = masked(text).encode(encoding, "backslashreplace").decode(encoding)
        self._try(lambda: self._stream.write(shown))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    output, errors = _Stream(sys.stdout), _Stream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()
            errors.flush()
