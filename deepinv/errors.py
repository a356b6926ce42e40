"""Errors and warnings for users, and the names by which they call a setting."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_setting_names: ContextVar[Mapping[str, str]] = ContextVar("setting_names")
_warnings: ContextVar[list[str]] = ContextVar("warnings")


class UserError(ValueError):
    """A fault that the user can mend. The command line shows its message with no traceback."""


class TemporaryFolderFull(UserError):
    """No room for temporary files. It is the cause, whatever the work was that needed them."""


def setting(argument: str) -> str:
    """The name of a Python ``argument`` in a message: itself, or the key that the user typed."""
    return _setting_names.get({}).get(argument, argument)


@contextmanager
def settings_named(names: Mapping[str, str]) -> Iterator[None]:
    """In this block, messages call the arguments in ``names`` by their values."""
    token = _setting_names.set({**_setting_names.get({}), **names})
    try:
        yield
    finally:
        _setting_names.reset(token)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "bad_alloc", "not enough memory"
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(one in str(error) for one in phrases))
    )


class MemoryHint(NamedTuple):
    """The setting to lower, if one helps, and what did not fit."""

    name: str | None
    holding: str


@contextmanager
def oom_hint(name: str | None, holding: str = "") -> Iterator[None]:
    """Name the cause if memory runs out in this block. The innermost block wins.

    ``name`` is the setting to lower, or ``None`` if none helps. ``holding`` is what the block
    allocates, as in ``"the Gram matrix of fc1 (8 GB)"``.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        vars(error).setdefault("memory_hint", MemoryHint(name, holding))
        raise


def memory_hint(error: BaseException) -> MemoryHint | None:
    return getattr(error, "memory_hint", None)


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Turn whatever a user's model or its library raises into a ``UserError`` about ``subject``."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, TemporaryFolderFull):
            raise
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{subject}: {kind}{' '.join(str(error).split())}") from error


def warn(message: str) -> None:
    """Print one line on standard error, from the first rank alone, and keep it for the summary."""
    _warnings.get([]).append(message)
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def collecting_warnings() -> Iterator[None]:
    """Keep the warnings of this block. Inside another such block, it adds to that one's."""
    token = _warnings.set(_warnings.get([]))
    try:
        yield
    finally:
        _warnings.reset(token)


def collected_warnings() -> list[str]:
    return list(dict.fromkeys(_warnings.get([])))


def first_line(error: BaseException) -> str:
    """What a library's error says, without the advice and the traces that follow it."""
    return str(error).strip().partition("\n")[0]
