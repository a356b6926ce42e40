"""Which layers the globs in ``exclude`` keep out of a compression."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from deepinv.errors import UserError, setting


def _covers(glob: str, name: str) -> bool:
    """A name also covers what lies under it, and ``name#2``, which is a module's second call."""
    patterns = glob, glob.replace("[", "[[]")  # brackets may be part of a name
    return any(fnmatchcase(name, one + rest) for one in patterns for rest in ("", "[./#]*"))


def excluded_names(globs: Sequence[str], names: Sequence[str]) -> frozenset[str]:
    """The ``names`` that any of the ``globs`` covers. One that covers none is an error."""
    for glob in globs:
        if not any(_covers(glob, name) for name in names):
            examples = [*get_close_matches(glob, names, 2), *names[:2], *names[-1:]]
            raise UserError(
                f"{setting('exclude')} has {glob}, which matches none of the layers that can be "
                f"compressed. They have names such as {', '.join(dict.fromkeys(examples))}"
            )
    return frozenset(name for name in names if any(_covers(glob, name) for glob in globs))
