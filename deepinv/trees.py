"""Settings as nested dicts."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

Tree = dict[str, Any]
Key = tuple[str, ...]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Tree:
    """``base`` with ``changes`` applied at every depth."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_section else value
    return result


def leaves(tree: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value in nested dicts, with the keys that lead to it."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*above, str(name)))
        else:
            yield (*above, str(name)), value


def nested(values: Mapping[Key, Any]) -> Tree:
    """The inverse of ``leaves``."""
    tree: Tree = {}
    for (*sections, name), value in values.items():
        place = tree
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return tree


def section_of(key: Key, sections: Collection[str]) -> str | None:
    """The first of the dotted names in ``sections`` that is ``key`` or lies above it."""
    dotted = ".".join(key)
    for section in sections:
        if dotted == section or dotted.startswith(f"{section}."):
            return section
    return None
