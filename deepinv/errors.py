"""What the command line shows without a traceback: one exception, and warnings."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class JobError(Exception):
    """A fault that the user can mend. The message names its cause."""


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "bad_alloc", "not enough memory"
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(one in str(error) for one in phrases))
    )


@contextmanager
def sized_by(setting: str) -> Iterator[None]:
    """Name the setting to lower if memory runs out in this block. The innermost block wins."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("setting_to_lower", setting)
        raise


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """Turn whatever a user's model or its library raises into a ``JobError`` about ``setting``."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        kind = "" if isinstance(error, JobError) else f"{type(error).__name__}: "
        raise JobError(f"{setting}: {kind}{' '.join(str(error).split())}") from error


def warn(message: str) -> None:
    """One line on standard error, from the first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr, flush=True)
