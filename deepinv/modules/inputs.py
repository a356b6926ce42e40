"""A model's input: one tensor, or several in a tuple or dict."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from deepinv.modules.copies import unwrap
from deepinv.modules.outputs import tensors_of


def sample_count(x: Any) -> int:
    """The length of the first tensor that has one."""
    if not (batches := [one for one in tensors_of(x) if one.ndim]):
        raise TypeError(
            "a batch must be a tensor with a sample in each row, or a tuple or dict of them, not "
            f"{type(x).__name__}"
        )
    return len(batches[0])


def call(model: Callable[..., Any], x: Any) -> Any:
    """``model(*x)`` or ``model(**x)`` if its ``forward`` takes that, and otherwise ``model(x)``."""
    if not isinstance(x, tuple | list | Mapping):
        return model(x)
    args, kwargs = ((), x) if isinstance(x, Mapping) else (x, {})
    forward = unwrap(model).forward if isinstance(model, nn.Module) else model
    try:
        inspect.signature(forward).bind(*args, **kwargs)
    except TypeError:
        args, kwargs = (x,), {}
    except ValueError:  # a built-in function has no signature
        pass
    return model(*args, **kwargs)
