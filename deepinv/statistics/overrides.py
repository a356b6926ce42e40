"""Attributes that are replaced for as long as any recording, on any thread, needs them to be."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()
_lock = threading.Lock()
_holders: Counter[tuple[int, str]] = Counter()
_originals: dict[tuple[int, str], Any] = {}


@contextmanager
def overriding(owner: object, name: str, value: Any) -> Iterator[None]:
    """The first block to start sets the attribute, and the last one to end puts it back."""
    key = id(owner), name
    with _lock:
        if not _holders[key]:
            _originals[key] = vars(owner).get(name, _INHERITED)
            setattr(owner, name, value)
        _holders[key] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[key] -= 1
            if not _holders[key]:
                del _holders[key]
                original = _originals.pop(key)
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
