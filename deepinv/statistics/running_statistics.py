"""Copies of the running statistics that a recording aims at, taken with one operator."""

import torch
from torch import Tensor, nn

from deepinv.statistics.layers import Layer, running_buffers
from deepinv.statistics.moments import Moments
from deepinv.torch_internals import copy_all, tensor_version


def _stamp(buffers: tuple[Tensor, Tensor]) -> list[tuple[int, int]]:
    """It changes when they are replaced or written. Tensors of inference mode count no writes."""
    return [(id(x), 0 if x.is_inference() else tensor_version(x)) for x in buffers]


class RunningStatistics:
    """The first layer to ask has all copied. One that has changed since gets a copy of its own.

    The copies cannot serve the next recording, since BatchNorm's own updates leave no stamp.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = [layer for layer in layers if layer.has_own_target]
        self._stamps: dict[str, list[tuple[int, int]]] = {}
        self._copies: dict[str, Moments] = {}
        self._originals: list[Tensor] = []  # which keep their ids from being used again

    def before_call(self, name: str, module: nn.Module) -> Moments:
        """Those that ``module`` has now. It is the layer of that ``name``, or a replica of it."""
        if not self._copies:
            found = {layer.name: running_buffers(layer.module) for layer in self._layers}
            self._copy({k: v for k, v in found.items() if not nn.parameter.is_lazy(v[0])})
        buffers = running_buffers(module)
        if _stamp(buffers) != self._stamps.get(name):
            self._copy({name: buffers})
        return self._copies[name]

    def _copy(self, buffers: dict[str, tuple[Tensor, Tensor]]) -> None:
        originals = [x for pair in buffers.values() for x in pair]
        with torch.no_grad():
            copies = [x if x.ndim == 1 else x.flatten() for x in copy_all(originals)]
        self._originals += originals
        for name, mean, var in zip(buffers, copies[::2], copies[1::2], strict=True):
            self._stamps[name] = _stamp(buffers[name])
            self._copies[name] = Moments(0, mean, var)
