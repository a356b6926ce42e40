"""Turn a recording into divergences and global moments, with one collective for all layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.global_modes import without_stale_tangent
from deepinv.execution.precision import to_device
from deepinv.statistics.moments import Moments
from deepinv.statistics.recording import Call, Recording, ReplicaKey, pooled
from deepinv.statistics.tables import Divergence, Layout, Table, divergences, stack
from deepinv.statistics.targets import Statistics

Labels = Tensor | Sequence[int]
NO_CLASS = -1
_SMALL_MESSAGE = 2**19  # channels of all classes. Above it, ranks first agree which are present.


def label_list(labels: Labels) -> list[int]:
    given = torch.as_tensor(labels)
    if given.ndim != 1 or (len(given) and given.is_floating_point()):
        raise ValueError(
            "labels must hold one integer for each sample, not a tensor of shape "
            f"{tuple(given.shape)} and {given.dtype}"
        )
    return given.long().tolist()


@contextmanager
def with_graph() -> Iterator[None]:
    """Results are cached, so they always carry their graph, even if first read under no_grad."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass
class Objective:
    """What a recording is compared with, and how. The counts of ``history`` are of samples."""

    targets: Statistics
    divergence: str | Divergence
    scope: str
    weights: Mapping[str, float]
    carry: float
    history: Statistics = field(default_factory=Statistics)
    class_tables: dict[object, Table] = field(default_factory=dict)


class Local(NamedTuple):
    """The moments of one process or replica, whole or by class, and its number of samples."""

    table: Table
    samples: Tensor


class Merged(NamedTuple):
    """What all ranks agree on after the collective."""

    table: Table
    layer_losses: Tensor


class Reduction:
    """Arithmetic on a recording. The caller keeps autograd on, since results are cached."""

    def __init__(self, recording: Recording, objective: Objective, group: Group) -> None:
        layers, self._device = recording.layers, recording.device
        for layer in layers:
            recording.keep_target(layer, layer.module)
        self._objective, self._group = objective, group
        self._grad_enabled, self._replicas = recording.grad_enabled, recording.replicas()
        self.has_run = bool(self._replicas)
        self.unaimed = [layer.name for layer in layers if layer.name not in recording.targets]
        self.dtype = recording.dtype
        sizes = recording.widths | recording.seen_widths
        if group.communicates and not all(recording.widths.values()):
            widths = gather(self._tensor(list(sizes.values())), group).amax(0)
            sizes = dict(zip(sizes, map(int, widths.tolist()), strict=True))
        self.layout = Layout(sizes, [layer.eps for layer in layers], self._device)
        self._weights = self._tensor([objective.weights.get(name, 1.0) for name in sizes])
        self._target = self.layout.table(recording.targets).detach()
        self.merged: Merged | None = None
        self._samples: Tensor | None = None  # of the whole batch, once the ranks have told
        self._carried: dict[int | None, Table] = {}

    def _tensor(self, numbers: Sequence[float] | float) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.float64), self._device)

    @cached_property
    def replicas(self) -> dict[ReplicaKey, Local]:
        return {
            key: Local(
                self.layout.table({k: pooled(v, self._device) for k, v in one.calls.items()}),
                self._tensor(one.samples),
            )
            for key, one in self._replicas.items()
        }

    def pool(self, parts: Sequence[Local]) -> Local:
        if not parts:
            return Local(self.layout.table({}), self._tensor(0))
        if len(parts) == 1:
            return parts[0]
        tables, samples = zip(*parts, strict=True)
        return Local(self.layout.pool(stack(tables)), torch.stack(samples).sum(0))

    def _in_batch_order(self, name: str, count: int) -> list[list[Moments]]:
        """For each time that the layer saw all ``count`` samples, the calls in which it did."""
        by_replica = [one.calls[name] for one in self._replicas.values() if name in one.calls]
        calls = [call for own in by_replica for call in own]
        if any(call.moments.mean.ndim == 1 for call in calls):
            raise RuntimeError(
                "the recording kept no moments of single samples. Pass per_sample=True"
            )

        def is_whole(some: Sequence[Call]) -> bool:
            return sum(len(call.moments.mean) for call in some) == count

        rounds = [calls] if is_whole(calls) else list(map(list, zip(*by_replica, strict=False)))
        if len(calls) != sum(map(len, rounds)) or not all(map(is_whole, rounds)):
            raise ValueError(
                f"there are {count} samples or labels, but the calls of layer {name!r} had "
                f"{[len(call.moments.mean) for call in calls][:8]} rows. Each sample needs one "
                "label, and one row on the first axis: give the layer a view, or leave it out"
            )
        return [[call.moments for call in sorted(one, key=lambda x: x.place)] for one in rounds]

    def samples(self, count: int | None = None) -> Table:
        """A row for each of this process's ``count`` samples, in the order of its batch."""
        rows: dict[str, int] = {}
        for replica in self._replicas.values():
            for name, calls in replica.calls.items():
                rows[name] = rows.get(name, 0) + sum(len(call.moments.mean) for call in calls)
        count = min(rows.values(), default=0) if count is None else count
        rounds = {name: self._in_batch_order(name, count) for name in rows}
        tables = []
        for index in range(max(map(len, rounds.values()), default=1)):
            parts = {name: own[index] for name, own in rounds.items() if index < len(own)}
            table = self.layout.table({k: self._joined(v) for k, v in parts.items()}, count)
            counts = [
                [one.count for one in parts.get(name, ()) for _ in range(len(one.mean))]
                for name in self.layout.sizes
            ]
            by_layer = self._tensor([one or [0] * count for one in counts])  # type: ignore[misc]
            tables.append(table._replace(count=by_layer.T))
        return tables[0] if len(tables) == 1 else self.layout.pool(stack(tables))

    def _joined(self, parts: list[Moments]) -> Moments:
        means, variances = (
            torch.cat([without_stale_tangent(x).to(self._device) for x in column])
            for column in list(zip(*parts, strict=True))[1:]
        )
        return Moments(0, means, variances)

    def classes(self, labels: Sequence[int]) -> list[int]:
        """The classes that get a row in the collective, which are the same on every rank."""
        known, own = [NO_CLASS, *self._objective.targets.classes], set(labels)
        if unknown := sorted(own - set(known)):
            raise ValueError(
                f"the targets have no class {unknown[0]}. Record them with by_class=True on data "
                f"that has it, or give its samples the label {NO_CLASS}"
            )
        is_present = [label in own for label in known]
        if self._group.communicates:
            if len(known) * len(self.layout.layer) <= _SMALL_MESSAGE:
                return known
            is_present = gather(self._tensor(is_present), self._group).any(0).tolist()
        return [label for label, flag in zip(known, is_present, strict=True) if flag] or known[:1]

    def local(self, labels: Sequence[int] = (), classes: Sequence[int] | None = None) -> Local:
        """The moments of this process: whole, or with a row for each of ``classes``."""
        if classes is None:
            return self.pool(list(self.replicas.values()))
        rows = {label: row for row, label in enumerate(classes)}
        index = torch.tensor([rows[label] for label in labels], dtype=torch.long)
        samples = to_device(index.bincount(minlength=len(rows)).double(), self._device)
        table = self.samples(len(labels))
        return Local(self.layout.group(table, to_device(index, self._device), len(rows)), samples)

    def losses(self, measured: Table, target: Table | None = None) -> Tensor:
        """Each layer's weighted divergence. Layers that have no target give 0."""
        if self.unaimed:
            is_aimed = self._tensor([name not in self.unaimed for name in self.layout.sizes])
            measured = measured._replace(count=measured.count * is_aimed)
        pair = measured, self._target if target is None else target
        kind = self._objective.divergence
        return divergences(kind, *pair, self.layout, self.dtype) * self._weights

    def _with_history(self, batch: Local, classes: Sequence[int] | None) -> tuple[Table, Tensor]:
        """``batch`` pooled with the earlier ones, and the samples that each layer has seen in all.

        The gradient is divided by the batch's own share, so that one weight suits any history.
        """
        table, history, layout = batch.table, self._objective.history, self.layout
        if not self._objective.carry:
            return table, table.count
        if classes is None:
            past = layout.table(history)
        else:
            past = stack([layout.table(history.classes.get(label, {})) for label in classes])
        is_seen = table.count > 0
        total = (past.count + batch.samples[..., None]) * is_seen
        share = (past.count / total.clamp(min=1)).clamp(max=self._objective.carry) * is_seen
        weight = share[..., layout.layer]
        mean, var = (x.detach() + (x - x.detach()) / (1 - weight) for x in table[1:])
        spread = weight * (1 - weight) * (mean - past.mean).square()
        mean, var = mean.lerp(past.mean, weight), var.lerp(past.var, weight) + spread
        return Table(table.count, mean, var), total

    def history(self) -> Statistics:
        """The history, with what has been merged of this recording, unless that overflowed."""
        old = self._objective.history
        new = Statistics(old, old.classes)
        for label, table in self._carried.items():
            own = Table(*(column.clone() for column in table))  # a view would keep all rows alive
            if own.var.isfinite().all() and (moments := self.layout.seen(own, torch.float64)):
                if label is None:
                    new.update(moments)
                else:
                    new.classes[label] = new.classes.get(label, {}) | moments
        return new

    def replica_losses(self) -> dict[ReplicaKey, Tensor]:
        """Each local replica's loss per layer."""
        losses = {}
        for key, (table, samples) in self.replicas.items():
            batch = Local(table, samples if self._samples is None else self._samples)
            losses[key] = self.losses(self._with_history(batch, None)[0])
        return losses

    def _gather(self, columns: Sequence[Tensor]) -> list[Tensor]:
        """Each column of every rank, stacked."""
        message = torch.cat([column.flatten() for column in columns])
        if self._group.size > 1 and self._grad_enabled and not message.requires_grad:
            message.requires_grad_()  # the other ranks wait for this one in backward
        rows = gather(message, self._group).split([one.numel() for one in columns], dim=1)
        return [row.reshape(len(row), *one.shape) for row, one in zip(rows, columns, strict=True)]

    def merge(self, local: Local, classes: Sequence[int] | None = None) -> Merged:
        """The collective. One that goes by ``classes`` gives the whole batch's ``merged`` too."""
        by_replica = self._objective.scope == "replica"
        needs_samples = by_replica or self._objective.carry or classes is not None
        columns = [*local.table, local.samples if needs_samples else self._tensor([])]
        if by_replica:
            losses = self.replica_losses().items()
            weighted = (one * self.replicas[key].samples for key, one in losses)
            columns.append(sum(weighted, torch.zeros_like(self._weights)))
        count, mean, var, samples, *rest = self._gather(columns)
        if not self.has_run and not count.any():
            raise RuntimeError(
                "no BatchNorm layer ran during the recording, nor any other that is measured. "
                "Call the model inside `with stats:`"
            )
        table = self.layout.pool(Table(count.detach(), mean, var))
        batch = Local(table, samples.detach().sum(0))
        if by_replica:
            self.merged = Merged(table, rest[0].sum(0) / batch.samples.clamp(min=1))
            return self.merged
        whole = batch if classes is None else self.without_classes(batch)
        carried, total = self._with_history(whole, None)
        self._samples, self._carried[None] = whole.samples, carried._replace(count=total).detach()
        self.merged = Merged(whole.table, self.losses(carried))
        if classes is None:
            return self.merged
        return Merged(whole.table, self._class_losses(batch, classes, self.merged.layer_losses))

    def without_classes(self, batch: Local) -> Local:
        return Local(self.layout.pool(batch.table), batch.samples.sum())

    def _class_losses(self, batch: Local, classes: Sequence[int], whole: Tensor) -> Tensor:
        """A class with no target at a layer takes the whole data's."""
        objective, layout = self._objective, self.layout
        keys = [(label, self._device, tuple(layout.sizes)) for label in classes]
        for key in (key for key in keys if key not in objective.class_tables):
            table = layout.table(objective.targets.classes.get(key[0], {}))
            has = (table.count > 0)[layout.layer]
            mean, var = (table[i].where(has, self._target[i]) for i in (1, 2))
            objective.class_tables[key] = Table(table.count, mean, var)
        carried, total = self._with_history(batch, classes)
        rows = carried._replace(count=total).detach()
        self._carried |= {label: rows.row(index) for index, label in enumerate(classes)}
        losses = self.losses(carried, stack([objective.class_tables[key] for key in keys]))
        average = losses.sum(0) / (batch.samples > 0).sum().clamp(min=1)
        # Running statistics know no classes, so those layers match the whole batch.
        has_classes = self._tensor([name in objective.targets for name in layout.sizes]) > 0
        return average.where(has_classes, whole)
