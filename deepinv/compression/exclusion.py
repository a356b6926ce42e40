"""Which layers the globs in ``exclude`` keep out of a compression."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from deepinv.errors import UserError, setting


def _covers(glob: str, name: str) -> bool:
    """Whether ``glob`` matches ``name``, or something that ``name`` lies under.

    So ``head`` covers ``head.conv``, the ONNX node ``head/Conv``, and its second call ``head#2``.
    """
    with_literal_brackets = glob.replace("[", "[[]")  # they may be part of a name
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, pattern + "[./#]*")
        for pattern in (glob, with_literal_brackets)
    )


def excluded_names(globs: Sequence[str], names: Sequence[str]) -> frozenset[str]:
    """The ``names`` that any of the ``globs`` covers. A glob that covers none is an error."""
    excluded: set[str] = set()
    for glob in globs:
        covered = [name for name in names if _covers(glob, name)]
        if not covered:
            examples = [*get_close_matches(glob, names, n=2), *names[:2], *names[-1:]]
            raise UserError(
                f"{setting('exclude')} has {glob}, which matches none of the layers that can be "
                f"compressed. They have names such as {', '.join(dict.fromkeys(examples))}"
            )
        excluded.update(covered)
    return frozenset(excluded)
