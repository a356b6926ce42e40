"""Point what a copy of a model holds, such as its hooks and closures, at the copy's own parts.

Only what leads to a replaced object is made anew. The rest stays shared, so a hook that appends to
the caller's list goes on doing that.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
)
from typing import Any

from torch import nn

_DICTS = (dict, OrderedDict, defaultdict)
_COLLECTIONS = (list, set, deque)
_BUILTIN_METHODS = (BuiltinMethodType, MethodWrapperType)
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
_TABLES = frozenset((*_DICTS, set))  # a module has a dozen empty ones
_PLAIN = frozenset((type(None), bool, int, float, str))
# A model may hold its trainer, and that a data set. These keep the search out of them.
_MOST_ITEMS = 10_000
_MOST_OBJECTS = 3


class _View:
    """Shares the ``__dict__`` of a caller's object, apart from the attributes in ``_own``.

    So the caller still sees whatever a hook stores on that object.
    """

    __slots__ = ()
    _own: dict[str, Any]
    _viewed: type


@cache
def _view_class(base: type, names: frozenset[str]) -> type:
    def attribute(name: str) -> property:
        return property(lambda self: self._own[name], lambda self, x: self._own.update({name: x}))

    members = {"__slots__": ("_own",), "_viewed": base, "__del__": lambda _: None}
    return type(base.__name__, (base, _View), members | {name: attribute(name) for name in names})


def _attributes(x: Any) -> dict[str, Any]:
    return vars(x) | x._own if isinstance(x, _View) else vars(x)


def _is_users_class(kind: Any) -> bool:
    """Whether it is an ordinary Python class that neither PyTorch nor deepinv defines."""
    is_library = kind.__module__.partition(".")[0] in ("torch", "deepinv")
    return (
        kind.__new__ is object.__new__
        and kind.__dictoffset__ != 0
        and not issubclass(kind, nn.Module)
        and (issubclass(kind, _View) or not is_library)
    )


_is_users: Callable[[Any], bool] = lru_cache(1024)(_is_users_class)


def _named_globals(function: FunctionType) -> dict[str, Any]:
    """The modules that a hook in a script or a notebook names directly."""
    scope, names = function.__globals__, function.__code__.co_names
    return {name: scope[name] for name in names if issubclass(type(scope.get(name)), nn.Module)}


def _target(x: Any) -> Any:
    with suppress(ReferenceError):
        return x() if type(x) is weakref.ref else x.__repr__.__self__


def _parts(x: Any) -> Iterable[Any]:
    """What ``x`` refers to, if it is of a kind that can be made anew."""
    kind = type(x)
    if kind in _DICTS:
        return (*x, *x.values()) if len(x) < _MOST_ITEMS else ()
    if kind in _COLLECTIONS or kind is tuple or (issubclass(kind, tuple) and hasattr(x, "_make")):
        return tuple(x) if len(x) < _MOST_ITEMS else ()
    if kind is MethodType:
        return x.__func__, x.__self__
    if kind in _BUILTIN_METHODS:
        return (x.__self__,)
    if kind is partial:
        return x.func, *x.args, *x.keywords.values()
    if kind is FunctionType and not str(x.__module__).startswith("deepinv."):
        defaults = *(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()
        return *(x.__closure__ or ()), *defaults, *_named_globals(x).values()
    if kind is CellType:
        with suppress(ValueError):  # an empty one
            return (x.cell_contents,)
    if kind is weakref.ref or kind in _PROXIES:
        return (_target(x),)
    return tuple(_attributes(x).values()) if kind is SimpleNamespace or _is_users(kind) else ()


class _Repointer:
    def __init__(self, replacements: Mapping[int, Any], own: Collection[int]) -> None:
        self._new, self._own = dict(replacements), own
        self._stale: dict[int, Any] = {}
        self._unfilled: list[tuple[Any, Any]] = []

    def _search(self, roots: Iterable[Any]) -> None:
        """Find everything that leads from ``roots`` to a replaced object."""
        waiting, holders = deque((root, 0) for root in roots), defaultdict(list)
        seen, found = {id(root) for root, _ in waiting}, []
        while waiting:
            x, depth = waiting.popleft()
            is_own = id(x) in self._own
            depth += not is_own and _is_users(type(x))
            parts = tuple(vars(x).values()) if is_own and _has_dict(x) else _parts(x)
            for part in [part for part in parts if type(part) not in _PLAIN]:
                if id(part) in self._new:
                    found.append(x)
                elif type(part) not in _TABLES or part:
                    holders[id(part)].append(x)
                    if id(part) not in seen and depth <= _MOST_OBJECTS:
                        seen.add(id(part))
                        waiting.append((part, depth))
        while found:
            if id(x := found.pop()) not in self._stale:
                self._stale[id(x)] = x
                found += [] if self._is_kept(x) else holders[id(x)]

    def _is_kept(self, x: Any) -> bool:
        """Whether ``x`` is the copy's own already, and is changed in place."""
        return id(x) in self._own and (type(x) in (*_DICTS, *_COLLECTIONS) or _has_dict(x))

    def run(self, roots: Iterable[Any]) -> None:
        self._search(roots)
        self._unfilled = [(x, x) for x in self._stale.values() if self._is_kept(x)]
        while self._unfilled:
            self._fill(*self._unfilled.pop())

    def _changes(self, x: Any) -> bool:
        return id(x) in self._new or id(x) in self._stale

    def _get(self, x: Any) -> Any:
        if id(x) not in self._new and id(x) in self._stale and not self._is_kept(x):
            self._new[id(x)] = self._make(x)
        return self._new.get(id(x), x)

    def _values(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._get(value) for name, value in table.items()}

    def _make(self, x: Any) -> Any:
        """What can be changed is filled later, since it may lie on a cycle."""
        kind, get = type(x), self._get
        if issubclass(kind, tuple):
            return getattr(kind, "_make", tuple)(map(get, x))
        if kind is MethodType:
            return MethodType(get(x.__func__), get(x.__self__))
        if kind in _BUILTIN_METHODS:
            return getattr(get(x.__self__), x.__name__)
        if kind is partial:
            return _like(x, partial(get(x.func), *map(get, x.args), **self._values(x.keywords)))
        if kind is FunctionType:
            return _like(x, self._function(x))
        if kind is weakref.ref or kind in _PROXIES:
            if id(target := _target(x)) in self._stale:
                return x  # nothing would keep a new target alive
            return (weakref.ref if kind is weakref.ref else weakref.proxy)(get(target))
        if _is_users(kind):
            names = {name for name, value in _attributes(x).items() if self._changes(value)}
            base, own = (x._viewed, dict(x._own)) if isinstance(x, _View) else (kind, {})
            new: Any = object.__new__(_view_class(base, frozenset(names | own.keys())))
            object.__setattr__(new, "__dict__", vars(x))
            object.__setattr__(new, "_own", own | {name: _attributes(x)[name] for name in names})
        else:
            new = CellType() if kind is CellType else copy.copy(x)
        self._unfilled.append((x, new))
        return new

    def _function(self, x: FunctionType) -> FunctionType:
        named = {k: v for k, v in _named_globals(x).items() if id(v) in self._new}
        scope = x.__globals__ | self._values(named) if named else x.__globals__
        defaults, cells = (
            one and tuple(map(self._get, one)) for one in (x.__defaults__, x.__closure__)
        )
        function = FunctionType(x.__code__, scope, x.__name__, defaults, cells)
        function.__kwdefaults__ = self._values(x.__kwdefaults__ or {}) or None
        function.__module__, function.__qualname__ = x.__module__, x.__qualname__
        return function

    def _fill(self, x: Any, new: Any) -> None:
        kind = type(x)
        if kind is CellType:
            new.cell_contents = self._get(x.cell_contents)
        elif kind in _DICTS or kind in _COLLECTIONS:
            items = [self._get(one) for one in x]
            if kind in _DICTS:
                items = list(zip(items, map(self._get, x.values()), strict=True))
            new.clear()
            (new.extend if kind in (list, deque) else new.update)(items)
        else:
            table = new._own if isinstance(new, _View) else vars(new)
            table.update({k: self._get(v) for k, v in table.items() if self._changes(v)})


def _has_dict(x: Any) -> bool:
    """Whether its attributes are all that ``x`` holds."""
    return issubclass(type(x), nn.Module | SimpleNamespace) or _is_users(type(x))


def _like(old: Any, new: Callable[..., Any]) -> Any:
    vars(new).update(vars(old))
    return new


def repoint(roots: Iterable[Any], replacements: Mapping[int, Any], own: Collection[int]) -> None:
    """Make whatever ``roots`` hold refer to ``replacements``, which are keyed by the old ``id``.

    Objects whose ``id`` is in ``own``, as that of each root must be, are changed in place.
    """
    _Repointer(replacements, own).run(roots)
