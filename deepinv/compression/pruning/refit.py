"""Fit the layers of a cut network, on what now reaches them, to the original's outputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor

from deepinv.compression.least_squares import Views, gram_hint
from deepinv.compression.pruning.layers import LayerFit, TracedLayer, kept_outputs, watching
from deepinv.models.weights.channel_plan import Plan, kept

DAMPING, SCARCE_DAMPING = 0.01, 0.1
_PASSES = 10  # however deep the network is


class _Reached(Exception):
    """Ends a forward pass at the last layer of interest."""


def _run_through(
    model: Any, names: Sequence[str], images: Tensor, see: Callable[[str, Tensor, Tensor], Any]
) -> None:
    def until_last(name: str, x: Tensor, output: Tensor) -> Tensor | None:
        output = see(name, x, output)
        if name == names[-1]:
            raise _Reached
        return output

    layers = {name: model.network.get_submodule(name) for name in names}
    with watching(layers, until_last), suppress(_Reached):
        model(images)


def _store(network: Any, name: str, layer: TracedLayer, matrix: Tensor) -> None:
    module = network.get_submodule(name)
    module.weight.copy_(matrix[:, : module.weight[0].numel()].reshape(module.weight.shape))
    if module.bias is not None:
        module.bias.copy_(matrix[:, -1])
    elif layer.norm is not None:
        network.get_submodule(layer.norm).running_mean -= matrix[:, -1]


@torch.no_grad()
def refit(
    teacher: Any, student: Any, layers: Mapping[str, TracedLayer], plan: Plan, views: Views
) -> None:
    """Each layer passes on the teacher's output, so that no two make up for the same error.

    Every rank must call this.
    """
    pixels = teacher.input_size[1] * teacher.input_size[2]
    count = max(one.views_needed(pixels) for one in layers.values())
    fits = {k: LayerFit(one, student.network.get_submodule(k), count) for k, one in layers.items()}
    channels = {k: kept(plan, k, "out", len(one.module.weight)) for k, one in layers.items()}
    targets: dict[str, Tensor] = {}

    def keep(name: str, _: Tensor, output: Tensor) -> None:
        targets[name] = kept_outputs(output, layers[name].module, channels[name])

    def add(name: str, x: Tensor, output: Tensor) -> Tensor:
        fits[name].add_batch(x, targets[name] - output, len(images), start, solve=True)
        return output.copy_(targets.pop(name))

    for start in views.starts(count):
        images = views.at(start)
        _run_through(teacher, list(layers), images.clone(), keep)
        _run_through(student, list(layers), images, add)
    for name, fit in fits.items():
        with gram_hint(name, layers[name].width):
            fit.finish(views.group, DAMPING, SCARCE_DAMPING)
            _store(student.network, name, layers[name], fit.solution().flatten(0, 1))


def stretches(layers: Mapping[str, TracedLayer], plan: Plan) -> list[dict[str, TracedLayer]]:
    """The ``layers`` from the first cut on, in the groups that are refitted together."""
    later = dropwhile(lambda name: "in" not in plan.get(name, ()), layers)
    names = [name for name in later if layers[name].is_plain]
    size = max(1, -(-len(names) // _PASSES))
    return [{k: layers[k] for k in names[i : i + size]} for i in range(0, len(names), size)]
