"""What losing channels costs: the error that their readers cannot make up for, and its effect.

A random direction ``v`` in the output is pulled back to a gradient ``g`` at each layer. An error
``e`` there moves the output along ``v`` by ``<g, e>``, and the square of that is on average the
squared channel error of the output. So every layer is measured at once, in time that is linear in
depth.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares import Views
from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import TracedLayer, geometry, watching
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.channels import Channels
from deepinv.modules.outputs import tensors_of

_CHUNKS = 32  # channels go in about so many rounds


class Saliency:
    """What a layer loses with some inputs, if it is refitted on the rest (Hassibi et al. 1993).

    With inverse Gram matrix P, and weights A whose rows are scaled by the root of their
    ``importance``, losing the columns S costs trace(A_S P_SS^-1 A_S^T).
    """

    def __init__(self, weights: Tensor, inverse: Tensor, importance: Tensor, kernel: int) -> None:
        self._original, self._weights, self._inverse = weights, weights, inverse
        self._scales, self._kernel = importance.sqrt()[:, None], kernel
        self._alive = torch.arange(len(inverse))  # the original column of each that is left

    def _columns(self, inputs: Tensor) -> Tensor:
        """Where the columns of these original input channels are now."""
        columns = inputs[..., None] * self._kernel + torch.arange(self._kernel)
        return torch.searchsorted(self._alive, columns.flatten(-2))

    def costs(self, inputs: Tensor) -> Tensor:
        """For each row of input indices."""
        columns = to_device(self._columns(inputs), self._weights.device)
        weights = (self._weights * self._scales).T[columns]
        blocks = self._inverse[columns[:, :, None], columns[:, None, :]]
        products = torch.linalg.solve(blocks, weights @ weights.mT)
        return products.diagonal(dim1=1, dim2=2).sum(1).cpu()

    def drop(self, inputs: Tensor) -> None:
        stays = torch.ones(len(self._alive), dtype=torch.bool)
        stays[self._columns(inputs.flatten())] = False
        lost, left = (
            to_device(one.nonzero()[:, 0], self._weights.device) for one in (~stays, stays)
        )
        rows = self._inverse[lost]
        update = torch.linalg.solve(rows[:, lost], rows[:, left])
        self._weights = self._weights[:, left] - self._weights[:, lost] @ update
        self._inverse = self._inverse[left[:, None], left].addmm_(rows[:, left].T, update, alpha=-1)
        self._alive = self._alive[stays]

    def change(self) -> Tensor:
        """The refitted matrix, with zeros for the lost columns, less the original."""
        alive = to_device(self._alive, self._weights.device)
        return (-self._original).index_add(1, alive, self._weights)


class Ranking(NamedTuple):
    """A group's channels in the order in which they go, and the summed cost of the first 0, 1, ...

    ``changes`` has, for each reader, the change of its matrix at each of some cuts, stacked.
    """

    order: list[int]
    costs: Tensor
    changes: dict[str, Tensor]


def rank_channels(
    group: ChannelGroup, readers: Mapping[str, Saliency], cuts: Collection[int], dtype: torch.dtype
) -> Ranking:
    """Drop the cheapest channels again and again, as far as the group allows."""
    order, costs, alive = list[int](), [0.0], torch.arange(group.width)
    changes: dict[str, list[Tensor]] = {name: [] for name in readers}
    for stop in sorted({*cuts, group.cuts[-1]}):
        while len(order) < stop:
            own = [one.costs(group.indices[k, "in"][alive]) for k, one in readers.items()]
            count = min(stop - len(order), max(1, group.width // _CHUNKS))
            values, places = torch.stack(own).sum(0).sort(stable=True)
            for name, reader in readers.items():
                reader.drop(group.indices[name, "in"][alive[places[:count]]])
            order += alive[places[:count]].tolist()
            costs += values[:count].clamp(min=1e-30).tolist()
            alive = alive[places[count:]].sort().values
        for name, reader in readers.items() if stop in cuts else ():
            changes[name].append(reader.change().to(dtype))
    stacked = {name: torch.stack(own) for name, own in changes.items()}
    return Ranking(order, torch.tensor(costs, dtype=torch.float64).cumsum(0), stacked)


class Pullback(NamedTuple):
    """A layer's input, and the gradient at its output, for so many images."""

    x: Tensor
    gradient: Tensor
    images: int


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
                weights = Channels.of(y).weights(y)
                terms.append((y * to_device(noise, y.device, y.dtype) * weights).sum())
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
