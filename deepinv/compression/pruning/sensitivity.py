"""How much an error in a layer moves the model's output, to first order.

A random direction ``v`` in the output is pulled back to a gradient ``g`` at each layer. An error
``e`` there moves the output along ``v`` by ``<g, e>``, and the square of that is on average the
squared channel error of the output. So every layer is measured at once, in time that is linear in
depth.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.least_squares import Views
from deepinv.compression.pruning.layers import TracedLayer, geometry, modules_of
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.channels import Channels
from deepinv.modules.outputs import tensors_of
from deepinv.modules.watching import watching_products


class Pullback(NamedTuple):
    """A layer's input ``x`` for one batch, and the ``gradient`` at its output."""

    x: Tensor
    gradient: Tensor
    image_count: int


def _random_projection(output: Tensor, rng: RngKey) -> Tensor:
    """``<v, output>``, in which each channel counts as it does in the channel error."""
    noise = rng.normal(slice(0, 1), output.shape)[0]
    weights = Channels.of(output).weights(output)
    return (output * to_device(noise, output.device, output.dtype) * weights).sum()


@torch.enable_grad()
def pull_back(
    model: nn.Module, layers: Mapping[str, TracedLayer], images: Tensor, seed: int
) -> dict[str, Pullback]:
    """Pull one random direction in the output back to each of the ``layers``."""
    inputs = {}
    outputs = {}

    def record(name: str, x: Tensor, output: Tensor) -> Tensor:
        inputs[name] = x.detach().clone()
        # A layer that makes position biases does not depend on the images, and has no graph yet.
        outputs[name] = output.requires_grad_()
        return output.clone()  # an operator may change it in place

    with watching_products(modules_of(layers), record):
        model_outputs = tensors_of(model(images.detach().requires_grad_()))
    projections = [
        _random_projection(output, RngKey(seed).at(index))
        for index, output in enumerate(model_outputs)
        if output.requires_grad
    ]
    gradients = torch.autograd.grad(projections, list(outputs.values()), materialize_grads=True)
    return {
        name: Pullback(inputs[name], gradient, len(images))
        for name, gradient in zip(outputs, gradients, strict=True)
    }


def output_importance(
    model: nn.Module, layers: Mapping[str, TracedLayer], views: Views, view_count: int
) -> dict[str, Tensor]:
    """For each layer's output channels, the sum of squared gradients. All ranks must call this."""
    sums = {
        name: module.weight.new_zeros(len(module.weight), dtype=torch.float64)
        for name, module in modules_of(layers).items()
    }
    for start in views.starts(view_count):
        for name, pullback in pull_back(model, layers, views.at(start), seed=start).items():
            gradient_rows = geometry(layers[name].module).rows(pullback.gradient)[0]
            sums[name] += gradient_rows.square().sum(0)
    for total in sums.values():
        all_reduce_sum(total, views.group)
    return sums


def output_shifts(layer: TracedLayer, pullback: Pullback, changes: Tensor) -> Tensor:
    """How far each of the ``changes`` to the layer's matrix moves each image's output: ``<g, e>``.

    ``changes`` is (changes, outputs, columns), and the result is (images, changes).
    """
    layout = geometry(layer.module)
    # Rows that belong to no single image are all counted for the first.
    is_per_image = pullback.x.ndim > 1 and len(pullback.x) % pullback.image_count == 0
    part_count = pullback.image_count if is_per_image else 1
    parts = zip(pullback.x.chunk(part_count), pullback.gradient.chunk(part_count), strict=True)
    shifts = []
    for x, gradient in parts:
        matrix_gradient = layout.rows(gradient)[0].T @ layout.patches(x, layer.has_offset)[0]
        shifts.append(changes.flatten(1) @ matrix_gradient.flatten())
    missing_rows = pullback.image_count - part_count
    return F.pad(torch.stack(shifts), (0, 0, 0, missing_rows))
