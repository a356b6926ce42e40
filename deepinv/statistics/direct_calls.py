"""Tell from a model's code whether it may run a layer as ``layer.forward(x)``, which skips hooks.

The answer errs towards yes: any mention of ``forward`` counts, in a module that has children or
in a function that such a module can reach.
"""

import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from deepinv.torch_internals import child_table

_NEVER = {"torch", "numpy", "deepinv", *sys.stdlib_module_names}
_MODEL_LIBRARIES = {"torchvision", "timm", "transformers"}  # only their forward methods are read


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    """Those of attributes and globals, and strings for ``getattr``, also in inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _used_by(function: FunctionType) -> Iterator[Any]:
    names = set(_names(function.__code__))
    for value in map(function.__globals__.get, names):
        if not isinstance(value, ModuleType):
            yield value
        elif value.__name__.partition(".")[0] not in _NEVER:
            yield from map(vars(value).get, names)
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def _reached_from(thing: Any) -> Iterator[Any]:
    """What a use of ``thing`` may run. The model's own modules are looked at by themselves."""
    if isinstance(thing, FunctionType):
        yield vars(thing).get("__wrapped__")
        if _package(thing) not in _NEVER | _MODEL_LIBRARIES:
            yield from _used_by(thing)
    elif isinstance(thing, MethodType | staticmethod | classmethod):
        yield thing.__func__
    elif isinstance(thing, property):
        yield thing.fget
    elif isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, list | tuple | dict):
        yield from filter(callable, thing.values() if isinstance(thing, dict) else thing)
    elif isinstance(thing, type):
        yield from thing.__bases__
        if _package(thing) in _MODEL_LIBRARIES:
            yield from (member for name, member in vars(thing).items() if "forward" in name)
        elif _package(thing) not in _NEVER:
            yield from vars(thing).values()
    elif not isinstance(thing, nn.Module):
        yield type(thing)


def may_call_forward(model: nn.Module) -> bool:
    parents = [module for module in model.modules() if child_table(module)]
    waiting: list[Any] = [type(module) for module in parents]
    waiting += [value for module in parents for value in vars(module).values()]
    visited: dict[int, Any] = {}
    while waiting:
        thing = waiting.pop()
        if id(thing) in visited:
            continue
        visited[id(thing)] = thing
        is_read = isinstance(thing, FunctionType) and _package(thing) not in _NEVER
        if is_read and "forward" in _names(thing.__code__):
            return True
        if isinstance(thing, str) and thing == "forward":  # for getattr
            return True
        waiting.extend(_reached_from(thing))
    return False
