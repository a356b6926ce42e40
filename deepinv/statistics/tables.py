"""The moments of all layers end to end, so that one operator serves them all, in float64."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.execution.precision import to_device
from deepinv.statistics.moments import Moments, merge

Divergence = Callable[[Moments, Moments], Tensor]


class Table(NamedTuple):
    """``count`` has an entry per layer, the rest per channel. Rows are samples or classes."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor

    def row(self, index: int) -> "Table":
        return Table(*(column[index] for column in self))

    def detach(self) -> "Table":
        return Table(*(column.detach() for column in self))


def stack(rows: Sequence[Table]) -> Table:
    return Table(*map(torch.stack, zip(*rows, strict=True)))


class Layout:
    """Which channels of a ``Table`` belong to which layer."""

    def __init__(self, sizes: Mapping[str, int], eps: list[float], device: torch.device) -> None:
        self.sizes, self.device = dict(sizes), device
        widths = list(sizes.values())
        self.layer = to_device(torch.repeat_interleave(torch.tensor(widths)), device)
        width, layer_eps = to_device(torch.tensor([widths, eps], dtype=torch.float64), device)
        self.width, self.eps = width.clamp(min=1), layer_eps[self.layer]

    def layer_sums(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(*values.shape[:-1], len(self.sizes))
        return sums.scatter_add(-1, self.layer.expand_as(values), values)

    def table(self, moments: Mapping[str, Moments], *rows: int) -> Table:
        """Layers that ``moments`` lacks have seen no values."""
        layers = [
            moments.get(name) or Moments(0, *torch.zeros(2, *rows, size, device=self.device))
            for name, size in self.sizes.items()
        ]
        counts = torch.tensor([layer.count for layer in layers], dtype=torch.float64)
        return Table(
            to_device(counts, self.device).expand(*rows, -1),
            torch.cat([layer.mean.to(self.device) for layer in layers], -1).double(),
            torch.cat([layer.var.to(self.device) for layer in layers], -1).double(),
        )

    def split(self, table: Table, dtype: torch.dtype) -> dict[str, Moments]:
        means, variances = (x.to(dtype).split(list(self.sizes.values()), -1) for x in table[1:])
        layers = zip(self.sizes, table.count.tolist(), means, variances, strict=True)
        return {name: Moments(int(count), mean, var) for name, count, mean, var in layers}

    def seen(self, table: Table, dtype: torch.dtype) -> dict[str, Moments]:
        """``split``, without the layers that saw no values."""
        return {name: one for name, one in self.split(table, dtype).items() if one.count}

    def pool(self, table: Table) -> Table:
        """The rows of ``table`` together."""
        if len(table.count) == 1:
            return table.row(0)
        _, mean, var = merge(table.count[..., self.layer], table.mean, table.var)
        return Table(table.count.sum(0), mean, var)

    def group(self, table: Table, index: Tensor, groups: int, *, is_even: bool) -> Table:
        """A row for each group, which pools the rows that ``index`` puts in it.

        ``is_even`` says that all rows have the same counts, so that each needs just one weight.
        """

        def sums(x: Tensor) -> Tensor:
            return x.new_zeros(groups, x.shape[1]).index_add(0, index, x)

        count = sums(table.count)
        weight = table.count / count.index_select(0, index).clamp(min=1)
        weight = weight.amax(1, keepdim=True) if is_even else weight.index_select(1, self.layer)
        mean = sums(weight * table.mean)
        offset = table.mean - mean.index_select(0, index)
        return Table(count, mean, sums(weight * table.var.addcmul(offset, offset)))


def _root(x: Tensor) -> Tensor:
    """The square root, with gradient 0 instead of infinity at 0. NaN stays NaN."""
    flat = x <= 0
    return x.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)


def _kl(measured: Table, target: Table, layout: Layout) -> Tensor:
    scale = target.var + layout.eps
    ratio = (measured.var + layout.eps) / scale
    doubled = (measured.mean - target.mean).square() / scale + (ratio - 1 - ratio.log())
    return _root(layout.layer_sums(doubled) / (2 * layout.width))


def _l2(measured: Table, target: Table, layout: Layout) -> Tensor:
    means = layout.layer_sums((measured.mean - target.mean).square())
    variances = layout.layer_sums((measured.var - target.var).square())
    return _root(means) + _root(variances)


NAMED = {"kl": _kl, "l2": _l2}


def divergences(
    kind: str | Divergence, measured: Table, target: Table, layout: Layout, dtype: torch.dtype
) -> Tensor:
    """Each layer's divergence in each row; 0 for a layer that saw no values."""
    if isinstance(kind, str):
        return NAMED[kind](measured, target, layout).masked_fill(measured.count == 0, 0)
    if measured.count.ndim == 2:
        target = Table(*(column.expand(len(measured.count), -1) for column in target))
        rows = ((measured.row(i), target.row(i)) for i in range(len(measured.count)))
        return torch.stack([divergences(kind, *pair, layout, dtype) for pair in rows])
    zero = measured.mean[:0].sum()  # keeps a rank that saw nothing in the graph
    pairs = zip(*(layout.split(one, dtype).values() for one in (measured, target)), strict=True)
    values = [zero + kind(found, goal) if found.count else zero for found, goal in pairs]
    if any(value.ndim for value in values):
        raise ValueError("a divergence must return a scalar for each layer")
    return torch.stack(values)
