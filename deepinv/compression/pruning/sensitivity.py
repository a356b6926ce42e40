"""How errors at the layers reach a model's output, to first order, from one backward pass.

A random direction ``v`` in the output is pulled back to a gradient ``g`` at each layer. An error
``e`` there moves the output along ``v`` by ``<g, e>``, and the square of that is on average the
squared error of the output. So every layer is measured at once, in time that is linear in depth.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares.views import Views
from deepinv.compression.pruning.layers import TracedLayer, geometry, watching
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.modules.outputs import tensors_of

_LEAST_SIZE = 0.01  # of a channel, as a share of its tensor's


class Pullback(NamedTuple):
    """A layer's input, and the gradient at its output, for so many images."""

    x: Tensor
    gradient: Tensor
    images: int


def typical_sizes(y: Tensor) -> Tensor:
    """The root mean square of an output, which for a map varies along each axis but the batch.

    A detector's boxes are far larger than its scores, and would otherwise hide all harm to them.
    """
    squares = y.square()
    sizes = overall = squares.mean().sqrt().clamp(min=1e-30)
    for axis in range(1, y.ndim) if y.ndim > 2 else ():
        own = squares.mean([k for k in range(y.ndim) if k != axis], keepdim=True).sqrt()
        sizes = sizes * (own / overall).clamp(min=_LEAST_SIZE)
    return sizes


def _pull_back(
    model: nn.Module, layers: Mapping[str, TracedLayer], images: Tensor, start: int
) -> dict[str, Pullback]:
    inputs, outputs = {}, {}

    def see(name: str, x: Tensor, output: Tensor) -> Tensor:
        # A layer that makes position biases does not depend on the images.
        inputs[name], outputs[name] = x.detach().clone(), output.requires_grad_()
        return output.clone()  # an operator may change it in place

    with torch.enable_grad(), watching({k: one.module for k, one in layers.items()}, see):
        terms = []
        for index, y in enumerate(tensors_of(model(images.detach().requires_grad_()))):
            if y.requires_grad:
                noise = RngKey(start).at(index).normal(slice(0, 1), y.shape)[0]
                noise = to_device(noise, y.device, y.dtype) / y[:1].numel() ** 0.5
                terms.append((y * noise / typical_sizes(y.detach())).sum())
        gradients = torch.autograd.grad(terms, list(outputs.values()), materialize_grads=True)
    return {
        k: Pullback(inputs[k], one, len(images)) for k, one in zip(outputs, gradients, strict=True)
    }


def pullbacks(
    model: nn.Module, layers: Mapping[str, TracedLayer], views: Views, count: int
) -> Iterator[dict[str, Pullback]]:
    """For each of this rank's batches of ``count`` views."""
    return (_pull_back(model, layers, views.at(start), start) for start in views.starts(count))


def output_importance(
    model: nn.Module, layers: Mapping[str, TracedLayer], views: Views, count: int
) -> dict[str, Tensor]:
    """For each layer's output channels, the sum of squared gradients. All ranks must call this."""
    sums = {
        k: one.module.weight.new_zeros(len(one.module.weight)).double() for k, one in layers.items()
    }
    for batch in pullbacks(model, layers, views, count):
        for name, (_, gradient, _) in batch.items():
            sums[name] += geometry(layers[name].module).rows(gradient)[0].square().sum(0)
    for total in sums.values():
        all_reduce_sum(total, views.group)
    return sums


def output_shifts(layer: TracedLayer, seen: Pullback, changes: Tensor) -> Tensor:
    """For each image and each of the ``changes`` to the layer's matrix, ``<g, e>``."""
    shape, images = geometry(layer.module), seen.images
    count = images if seen.x.ndim > 1 and len(seen.x) % images == 0 else 1
    shifts = []
    for x, gradient in zip(seen.x.chunk(count), seen.gradient.chunk(count), strict=True):
        own = shape.rows(gradient)[0].T @ shape.patches(x, layer.has_offset)[0]
        shifts.append(changes.flatten(1) @ own.flatten())
    # Rows that belong to no one image are booked to the first.
    return torch.nn.functional.pad(torch.stack(shifts), (0, 0, 0, images - count))
