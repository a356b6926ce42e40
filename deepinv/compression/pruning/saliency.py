"""Rank a group's channels by the error that their readers cannot make up for without them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.execution.precision import to_device

_ROUNDS = 32  # a group's channels go in about so many rounds, with the costs updated between them
_MIN_COST = 1e-30  # costs serve as divisors


class Saliency:
    """What a layer loses with some inputs, if it is refitted on the rest (Hassibi et al. 1993).

    With inverse Gram matrix P, and weights A whose rows are scaled by the root of their
    ``importance``, losing the columns S costs trace(A_S P_SS^-1 A_S^T). Each input channel has
    ``kernel`` columns.

    ``weights`` is (outputs, columns), ``inverse`` is (columns, columns), and ``importance`` has a
    value for each output.
    """

    def __init__(self, weights: Tensor, inverse: Tensor, importance: Tensor, kernel: int) -> None:
        self._original_weights = weights
        self._weights = weights
        self._inverse = inverse
        self._row_scales = importance.sqrt()[:, None]
        self._kernel = kernel
        self._original_columns = torch.arange(len(inverse))  # of the columns that are left

    def _columns(self, inputs: Tensor) -> Tensor:
        """Where the columns of these original input channels are now."""
        columns = inputs[..., None] * self._kernel + torch.arange(self._kernel)
        return torch.searchsorted(self._original_columns, columns.flatten(-2))

    def costs(self, inputs: Tensor) -> Tensor:
        """For each row of ``inputs``, the cost of losing the input channels in it."""
        columns = to_device(self._columns(inputs), self._weights.device)
        weights = (self._weights * self._row_scales).T[columns]  # A_S^T: (rows, |S|, outputs)
        blocks = self._inverse[columns[:, :, None], columns[:, None, :]]  # P_SS: (rows, |S|, |S|)
        products = torch.linalg.solve(blocks, weights @ weights.mT)
        return products.diagonal(dim1=1, dim2=2).sum(1).cpu()

    def drop(self, inputs: Tensor) -> None:
        """Remove these input channels, and refit the weights on the rest."""
        is_kept = torch.ones(len(self._original_columns), dtype=torch.bool)
        is_kept[self._columns(inputs.flatten())] = False
        lost = to_device((~is_kept).nonzero()[:, 0], self._weights.device)
        kept = to_device(is_kept.nonzero()[:, 0], self._weights.device)

        # The inverse for the kept columns K is the Schur complement P_KK - P_KS P_SS^-1 P_SK.
        lost_rows = self._inverse[lost]
        update = torch.linalg.solve(lost_rows[:, lost], lost_rows[:, kept])
        self._weights = self._weights[:, kept] - self._weights[:, lost] @ update
        self._inverse = self._inverse[kept[:, None], kept]
        self._inverse.addmm_(lost_rows[:, kept].T, update, alpha=-1)
        self._original_columns = self._original_columns[is_kept]

    def change(self) -> Tensor:
        """The refitted matrix, with zeros for the lost columns, less the original."""
        columns = to_device(self._original_columns, self._weights.device)
        return (-self._original_weights).index_add(1, columns, self._weights)


class Ranking(NamedTuple):
    """A group's channels in the ``order`` in which they go.

    ``costs[k]`` is the cost of losing the first ``k``. ``changes`` has, for each reader, the
    change of its weight matrix at each recorded cut, shaped (cuts, outputs, columns).
    """

    order: list[int]
    costs: Tensor
    changes: dict[str, Tensor]


def rank_channels(
    group: ChannelGroup, readers: Mapping[str, Saliency], cuts: Collection[int], dtype: torch.dtype
) -> Ranking:
    """Drop the cheapest channels again and again, as far as the group allows.

    The readers' changes are recorded at each of the ``cuts``, as ``dtype``.
    """
    inputs = {name: group.indices[name, "in"] for name in readers}
    max_per_round = max(1, group.width // _ROUNDS)
    remaining = torch.arange(group.width)
    order: list[int] = []
    costs = [0.0]
    changes: dict[str, list[Tensor]] = {name: [] for name in readers}

    for cut in sorted({*cuts, group.cuts[-1]}):
        while len(order) < cut:
            by_reader = [reader.costs(inputs[name][remaining]) for name, reader in readers.items()]
            sorted_costs, cheapest_first = torch.stack(by_reader).sum(0).sort(stable=True)
            count = min(cut - len(order), max_per_round)
            dropped = remaining[cheapest_first[:count]]
            remaining = remaining[cheapest_first[count:]].sort().values
            for name, reader in readers.items():
                reader.drop(inputs[name][dropped])
            order += dropped.tolist()
            costs += sorted_costs[:count].clamp(min=_MIN_COST).tolist()
        if cut in cuts:
            for name, reader in readers.items():
                changes[name].append(reader.change().to(dtype))

    return Ranking(
        order=order,
        costs=torch.tensor(costs, dtype=torch.float64).cumsum(0),
        changes={name: torch.stack(at_cuts) for name, at_cuts in changes.items()},
    )
