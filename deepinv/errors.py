"""The one exception that the command line shows without a traceback."""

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
