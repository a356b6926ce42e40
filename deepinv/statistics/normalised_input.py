"""Find what a layer with a ``forward`` of its own normalises, which may not be its input.

A pre-hook starts a ``Watch``, which sees the layer's calls of the normalising functions, and the
forward hook ``finish`` ends it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from deepinv.statistics.layers import Layer, is_sample_norm

# The axis of the channels, and the place of the running mean among the arguments.
_BATCH_NORMS: dict[Any, tuple[int, int | None]] = {F.batch_norm: (1, 1), torch.batch_norm: (1, 3)}
_SAMPLE_NORMS: dict[Any, tuple[int, int | None]] = {
    **dict.fromkeys((F.group_norm, torch.group_norm), (1, None)),
    **dict.fromkeys((F.layer_norm, torch.layer_norm), (-1, None)),
}


class _Open(threading.local):
    def __init__(self) -> None:
        self.watches: list[Watch] = []


_open = _Open()


class Watch(TorchFunctionMode):
    """One call of ``module``. ``record`` gets what it normalises, as (N, C, ...)."""

    def __init__(
        self, layer: Layer, module: nn.Module, x: Tensor, record: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.module, self._layer, self._record = module, layer, record
        self._functions = _SAMPLE_NORMS if is_sample_norm(module) else _BATCH_NORMS
        self._given = x.clone()  # the layer may overwrite it
        self._has_seen = self._is_inside = False

    def start(self) -> None:
        _open.watches.append(self.__enter__())

    def see(self, x: Tensor, running_mean: Tensor | None) -> None:
        children = list(self.module.modules())[1:]
        is_childs = running_mean is not None and any(
            running_mean is getattr(child, "running_mean", None) for child in children
        )
        if not (self._is_inside or is_childs) and x.shape[1:2] == (self._layer.channels,):
            self._has_seen = True
            self._record(self._layer.samples_first(x))

    def end(self) -> None:
        """A layer that does the arithmetic itself is taken to normalise its input."""
        if not self._has_seen:
            self._record(self._layer.channels_first(self._given))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.batch_norm_stats and not args[0].equal(self._given):
            raise ValueError(
                f"layer {self._layer.name!r} transforms its input before PyTorch's SyncBatchNorm, "
                "which cannot be measured. Call deepinv.convert_sync_batchnorm on the model"
            )
        if func not in self._functions:
            return func(*args, **kwargs)
        axis, place = self._functions[func]
        mean = args[place] if place and place < len(args) else kwargs.get("running_mean")
        self.see((args[0] if args else kwargs["input"]).movedim(axis, 1), mean)
        self._is_inside = True  # a jvp turns the call into deepinv's own, which reports too
        try:
            return func(*args, **kwargs)
        finally:
            self._is_inside = False


def report(x: Tensor, running_mean: Tensor | None) -> None:
    """Tell this thread's watches of a batch normalisation that no mode can see."""
    for watch in _open.watches:
        watch.see(x, running_mean)


def is_watched(module: nn.Module) -> bool:
    return any(watch.module is module for watch in _open.watches)


def _close() -> Watch:
    watch = _open.watches.pop()
    watch.__exit__(None, None, None)
    return watch


def finish(module: nn.Module, args: Any, output: Any) -> None:
    """It runs after an error too, with no ``output``. Saved models name this function."""
    ended = []
    while _open.watches and _open.watches[-1].module is module:
        ended.append(_close())
    for watch in ended if output is not None else ():
        watch.end()


def abandon() -> None:
    """End this thread's watches after Ctrl-C, which skips ``finish``."""
    while _open.watches:
        _close()
