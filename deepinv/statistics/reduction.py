"""Turn a recording into losses and global moments, with one collective for all layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.global_modes import without_stale_tangent
from deepinv.execution.precision import to_device
from deepinv.statistics.divergences import Divergence, Layout, Table, layer_losses
from deepinv.statistics.moments import Moments, merge, pool
from deepinv.statistics.recording import Recording, Replica, ReplicaKey


@dataclass(frozen=True)
class Merged:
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
