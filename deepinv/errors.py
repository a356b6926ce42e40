"""What the command line shows without a traceback: one exception, and warnings."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class JobError(Exception):
    """A fault that the user can mend. The message names its cause."""


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """Turn whatever a user's model or its library raises into a ``JobError`` about ``setting``."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, JobError) else f"{type(error).__name__}: "
        raise JobError(f"{setting}: {kind}{' '.join(str(error).split())}") from error


def warn(message: str) -> None:
    """One line on standard error, from the first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr, flush=True)
