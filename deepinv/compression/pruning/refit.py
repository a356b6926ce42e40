"""Fit the layers of a cut network, on what now reaches them, to the original's outputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor

from deepinv.compression.least_squares import Views, gram_hint
from deepinv.compression.pruning.layers import LayerFit, TracedLayer, kept_outputs
from deepinv.models.weights.channel_plan import Plan, kept
from deepinv.modules.watching import Watcher, watching_products

DAMPING = 0.01  # the ridge penalty, as a share of the inputs' mean energy, as in GPTQ
SCARCE_DAMPING = 0.1  # is added when a fit has as many weights as rows. See Regression.finish
_MAX_STRETCHES = 10  # each takes a pass over the images, so this keeps the time linear in depth


class _LastLayerReached(Exception):
    """Ends a forward pass at the last layer of interest."""


def _run_up_to_last(model: Any, names: Sequence[str], images: Tensor, watcher: Watcher) -> None:
    """Run ``model`` as far as the last of the named layers, and let ``watcher`` see each."""

    def watch_until_last(name: str, x: Tensor, output: Tensor) -> Tensor | None:
        replacement = watcher(name, x, output)
        if name == names[-1]:
            raise _LastLayerReached
        return replacement

    layers = {name: model.network.get_submodule(name) for name in names}
    with watching_products(layers, watch_until_last), suppress(_LastLayerReached):
        model(images)


def _store_fit(network: Any, name: str, layer: TracedLayer, matrix: Tensor) -> None:
    """Write a fitted ``matrix``, with a row for each output channel, into the layer.

    If the layer has offsets, they are the last column. They go into its bias, or else into the
    running mean of its BatchNorm.
    """
    module = network.get_submodule(name)
    weights = matrix[:, : module.weight[0].numel()]
    module.weight.copy_(weights.reshape(module.weight.shape))
    if module.bias is not None:
        module.bias.copy_(matrix[:, -1])
    elif layer.norm is not None:
        running_mean = network.get_submodule(layer.norm).running_mean
        running_mean -= matrix[:, -1].view_as(running_mean)


@torch.no_grad()
def refit(
    teacher: Any, student: Any, layers: Mapping[str, TracedLayer], plan: Plan, views: Views
) -> None:
    """Fit some ``layers`` of ``student``, which ``plan`` has cut. Every rank must call this.

    Meanwhile each layer passes on the teacher's output, so that no two make up for the same error.
    """
    _, height, width = teacher.input_size
    view_count = max(layer.views_needed(height * width) for layer in layers.values())
    fits = {}
    kept_channels = {}
    for name, layer in layers.items():
        fits[name] = LayerFit(layer, student.network.get_submodule(name), view_count)
        kept_channels[name] = kept(plan, name, "out", len(layer.module.weight))

    def add_batch(images: Tensor, seed: int) -> None:
        targets = {}

        def record_target(name: str, _: Tensor, output: Tensor) -> None:
            targets[name] = kept_outputs(output, layers[name].module, kept_channels[name])

        def add_errors(name: str, x: Tensor, output: Tensor) -> Tensor:
            target = targets.pop(name)
            fits[name].add_errors(x, target - output, len(images), seed)
            return output.copy_(target)

        _run_up_to_last(teacher, list(layers), images.clone(), record_target)
        _run_up_to_last(student, list(layers), images, add_errors)

    for start in views.starts(view_count):
        add_batch(views.at(start), seed=start)
    for name, fit in fits.items():
        with gram_hint(name, layers[name].width):
            fit.finish(views.group, DAMPING, SCARCE_DAMPING)
            _store_fit(student.network, name, layers[name], fit.solution().flatten(0, 1))


def loses_inputs(plan: Plan, name: str) -> bool:
    return "in" in plan.get(name, {})


def stretches(layers: Mapping[str, TracedLayer], plan: Plan) -> list[dict[str, TracedLayer]]:
    """Split the plain ``layers``, from the first cut on, into stretches of consecutive ones.

    The layers of a stretch are refitted together, in one call of ``refit``.
    """
    from_first_cut = dropwhile(lambda name: not loses_inputs(plan, name), layers)
    names = [name for name in from_first_cut if layers[name].is_plain]
    length = max(1, math.ceil(len(names) / _MAX_STRETCHES))
    return [
        {name: layers[name] for name in names[start : start + length]}
        for start in range(0, len(names), length)
    ]
