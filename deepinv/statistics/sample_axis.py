"""Make sure that a layer's first axis holds the samples, where its shape cannot show that.

A layer that takes (tokens, samples, channels) has the wrong number of rows, and is refused for
that, unless the batch has as many samples as tokens. A trial on another number tells then.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from deepinv.modules.copies import named_layers, shadow
from deepinv.modules.outputs import tensors_of
from deepinv.statistics.hooks import Hook
from deepinv.statistics.layers import Layer, device_of
from deepinv.statistics.normalised_input import finish
from deepinv.torch_internals import post_hook_table, pre_hook_table, pytree, replace_tables

if TYPE_CHECKING:
    from deepinv.statistics.recording import Recording


def _without_recorders(hooks: dict[int, Any]) -> dict[int, Any]:
    return OrderedDict(
        (key, hook) for key, hook in hooks.items() if not (isinstance(hook, Hook) or hook is finish)
    )


class SampleAxes:
    """What is known of the first axis of the ``layers`` that keep each sample's moments."""

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self._model = model
        self._unsettled = [x for x in layers if x.per_sample and not x.has_samples_first]
        self.faults: dict[str, str] = {}  # by layer, why its rows cannot be taken as samples

    @contextmanager
    def checking(self, recording: "Recording") -> Iterator[None]:
        """Settle what the model's first call in this block can."""
        if not self._unsettled:
            yield
            return
        calls: list[Any] = []

        def keep(_: nn.Module, args: Any, kwargs: Any = None) -> None:
            if not calls:
                calls.append((args, kwargs or {}))

        with self._model.register_forward_pre_hook(keep, with_kwargs=True):
            yield
        batches = [x for x in tensors_of(calls) if x.ndim]
        if batches:
            self._settle(recording.shapes, calls[0], len(batches[0]))

    def _settle(self, shapes: dict[str, torch.Size], call: Any, count: int) -> None:
        fitting = [x for x in self._unsettled if shapes.get(x.name, ())[:1] == (count,)]
        doubtful = [x for x in fitting if count in shapes[x.name][2:]]
        if count < 2:
            return
        if doubtful:
            self.faults |= self._try(doubtful, call, count)
        self._unsettled = [layer for layer in self._unsettled if layer not in fitting]

    def _try(self, layers: list[Layer], call: Any, count: int) -> dict[str, str]:
        """Run a shadow of the model on another number of samples, and see whose rows follow."""
        twin, device = shadow(self._model, {}), device_of(self._model)
        for module in twin.modules():
            module.training = False
            replace_tables(
                module,
                forward_pre_hooks=_without_recorders(pre_hook_table(module)),
                forward_hooks=_without_recorders(post_hook_table(module)),
            )
        faults = {}

        def check(layer: Layer, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            value = output if layer.at == "output" else (*args, *kwargs.values())[0]
            if len(layer.channels_first(value)) == count:
                faults[layer.name] = "does not hold the samples, and may hold tokens"

        def resized(x: Tensor) -> Tensor:
            if x.shape[:1] == (count,):
                x = torch.cat((x, x[:1])) if count == 2 else x[:2]
            return x.to(device, copy=True)

        twins = dict(named_layers(twin))
        for layer in layers:
            twins[layer.name].register_forward_hook(partial(check, layer), with_kwargs=True)
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            args, kwargs = pytree.tree_map_only(Tensor, resized, call)
            try:
                twin(*args, **kwargs)
            except (RuntimeError, ValueError, AssertionError) as error:
                fault = f"may hold samples or tokens, and a trial on another batch failed ({error})"
                return {layer.name: fault for layer in layers}
        return faults
