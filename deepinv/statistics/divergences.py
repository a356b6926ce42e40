"""Distances between measured and target moments, for all layers at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.execution.precision import to_device
from deepinv.statistics.moments import Moments

Divergence = Callable[[Moments, Moments], Tensor]


class Table(NamedTuple):
    """Moments of all layers end to end: ``count`` has an entry per layer, the rest per channel."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor


class Layout:
    """Which channels of a ``Table`` belong to which layer, and what each layer weighs."""

    def __init__(
        self, sizes: list[int], eps: list[float], weights: list[float], device: torch.device
    ) -> None:
        self.sizes = sizes
        self.layer = to_device(torch.repeat_interleave(torch.tensor(sizes)), device)
        by_layer = torch.tensor([sizes, eps, weights], dtype=torch.float64)
        self.width, layer_eps, self.weight = to_device(by_layer, device)
        self.eps = layer_eps[self.layer]

    def layer_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.sizes)).index_add(0, self.layer, values)

    def split(self, table: Table, dtype: torch.dtype) -> list[Moments]:
        means, variances = (values.to(dtype).split(self.sizes) for values in table[1:])
        counts = map(int, table.count.tolist())
        return [Moments(*layer) for layer in zip(counts, means, variances, strict=True)]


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


def layer_losses(
    divergence: str | Divergence, measured: Table, target: Table, layout: Layout, dtype: torch.dtype
) -> Tensor:
    """Each layer's weighted divergence; 0 for a layer that saw no values."""
    if isinstance(divergence, str):
        losses = NAMED[divergence](measured, target, layout).masked_fill(measured.count == 0, 0)
        return losses * layout.weight
    zero = measured.mean[:0].sum()  # keeps a rank that saw nothing in the graph
    pairs = zip(layout.split(measured, dtype), layout.split(target, dtype), strict=True)
    values = [zero + divergence(seen, goal) if seen.count else zero for seen, goal in pairs]
    if any(value.ndim for value in values):
        raise ValueError("a divergence must return a scalar for each layer")
    return torch.stack(values) * layout.weight
