"""Turn a recording into divergences and global moments, with one collective for all layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.global_modes import without_stale_tangent
from deepinv.execution.precision import to_device
from deepinv.statistics.moments import Moments, merge, pool
from deepinv.statistics.recording import Recording, Replica, ReplicaKey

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


class Merged(NamedTuple):
    """What all ranks agree on after the collective."""

    table: Table
    layer_losses: Tensor


class Reduction:
    """Arithmetic on a recording's per-channel vectors, all in float64.

    Results are cached, so they always carry their graph, even if first read under ``no_grad``.
    """

    def __init__(
        self,
        recording: Recording,
        divergence: str | Divergence,
        scope: str,
        weights: Mapping[str, float],
        group: Group,
    ) -> None:
        layers = recording.layers
        for layer in layers:
            recording.keep_target(layer, layer.module)
        self._divergence, self._scope, self._group = divergence, scope, group
        self._grad_enabled = recording.grad_enabled
        self._replicas = recording.replicas()
        self._device = recording.device
        self.names = [layer.name for layer in layers]
        self.adjust: Callable[[Table], Table] | None = None
        targets = [recording.targets[name] for name in self.names]
        seen = [calls[0] for one in self._replicas.values() for calls in one.calls.values()]
        is_double = any(part.mean.dtype == torch.float64 for part in seen or targets)
        self.dtype = torch.float64 if is_double else torch.float32
        with torch.inference_mode(False):
            self.layout = Layout(
                [layer.channels for layer in layers],
                [layer.eps for layer in layers],
                [weights.get(name, 1.0) for name in self.names],
                self._device,
            )
            self._target = Table(*(column.detach() for column in self._table(targets)))

    def _table(self, layers: Sequence[Moments]) -> Table:
        counts = [float(layer.count) for layer in layers]
        return Table(
            to_device(torch.tensor(counts, dtype=torch.float64), self._device),
            torch.cat([layer.mean.to(self._device) for layer in layers]).double(),
            torch.cat([layer.var.to(self._device) for layer in layers]).double(),
        )

    def table_of(self, moments: Mapping[str, Moments]) -> Table:
        """Layers that ``moments`` lacks have seen no values."""
        return self._table(
            [
                moments.get(name) or Moments(0, *torch.zeros(2, size, device=self._device))
                for name, size in zip(self.names, self.layout.sizes, strict=True)
            ]
        )

    def _measured(self, replicas: Sequence[Replica]) -> Table:
        layers = {}
        for name in self.names:
            calls = [
                Moments(count, without_stale_tangent(mean), without_stale_tangent(var))
                for replica in replicas
                for count, mean, var in replica.calls.get(name, ())
            ]
            if calls:
                layers[name] = pool(calls, self._device)
        return self.table_of(layers)

    def losses(self, measured: Table) -> Tensor:
        measured = self.adjust(measured) if self.adjust else measured
        return layer_losses(self._divergence, measured, self._target, self.layout, self.dtype)

    @cached_property
    def replica_losses(self) -> dict[ReplicaKey, Tensor]:
        """Each local replica's loss per layer."""
        with torch.inference_mode(False), torch.enable_grad():
            return {key: self.losses(self._measured([one])) for key, one in self._replicas.items()}

    @cached_property
    def merged(self) -> Merged:
        with torch.inference_mode(False), torch.enable_grad():
            columns = list(self._measured(list(self._replicas.values())))
            if self._scope == "replica":
                columns += self._sample_weighted_losses()
            message = torch.cat(columns)
            if self._group.size > 1 and self._grad_enabled and not message.requires_grad:
                message.requires_grad_()  # the other ranks wait for this one in backward
            rows = gather(message, self._group).split([len(column) for column in columns], dim=1)
            counts = rows[0].detach()
            if not self._replicas and not counts.any():
                raise RuntimeError(
                    "no BatchNorm layer ran during the recording. Call the model inside "
                    "`with stats:`"
                )
            _, mean, var = merge(counts[:, self.layout.layer], rows[1], rows[2])
            table = Table(counts.sum(0), mean, var)
            if self._scope == "global":
                return Merged(table, self.losses(table))
            return Merged(table, rows[3].sum(0) / rows[4].detach().sum().clamp(min=1))

    def _sample_weighted_losses(self) -> list[Tensor]:
        total = torch.zeros_like(self.layout.weight)
        for key, losses in self.replica_losses.items():
            total = total + losses * self._replicas[key].samples
        return [total, total.new_full([1], sum(one.samples for one in self._replicas.values()))]
