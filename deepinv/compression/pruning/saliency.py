"""Rank a group's channels by the error that their readers cannot make up for."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.execution.precision import to_device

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
