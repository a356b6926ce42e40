"""Turn a recording into divergences and global moments, with one collective for all layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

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
from deepinv.torch_internals import in_func_transform, tensor_version

_Kept = TypeVar("_Kept")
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


def _places(labels: Sequence[int] | Tensor, classes: Sequence[int]) -> Tensor:
    """The place of each label among ``classes``."""
    in_order, places = torch.tensor(classes).sort()
    return places[torch.searchsorted(in_order, torch.as_tensor(labels, dtype=torch.long))]


def _value_counts(parts: list[Moments] | None, samples: int) -> Tensor:
    """For each of the ``samples``, the values in a channel of a layer that saw these ``parts``."""
    if parts is None:
        return torch.zeros(samples, dtype=torch.float64)
    counts = torch.tensor([part.count for part in parts], dtype=torch.float64)
    return counts.repeat_interleave(torch.tensor([len(part.mean) for part in parts]))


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
        self._tables, self._row_faults = recording.tables, recording.row_faults
        self._grad_enabled, self._replicas = recording.grad_enabled, recording.replicas()
        self.has_run = bool(self._replicas)
        self.unaimed = [layer.name for layer in layers if layer.name not in recording.targets]
        self.dtype = recording.dtype
        sizes = recording.widths | recording.seen_widths
        if group.communicates and not all(recording.widths.values()):
            widths = gather(self._tensor(list(sizes.values())), group).amax(0)
            sizes = dict(zip(sizes, map(int, widths.tolist()), strict=True))
        eps = [layer.eps for layer in layers]
        self.layout = self._kept("layout", (sizes, eps), lambda: Layout(sizes, eps, self._device))
        weights = [objective.weights.get(name, 1.0) for name in sizes]
        self._weights = self._kept("weights", weights, lambda: self._tensor(weights))
        self._targets = recording.targets
        self.merged: Merged | None = None
        self._samples: Tensor | None = None  # of the whole batch, once the ranks have told
        self._carried: dict[int | None, Table] = {}

    def _tensor(self, numbers: Sequence[float] | float) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.float64), self._device)

    def _kept(self, name: str, stamp: Any, make: Callable[[], _Kept]) -> _Kept:
        """What ``make`` gave for an earlier recording on this device, if its ``stamp`` was this."""
        if in_func_transform():  # whose tensors must not outlive it
            return make()
        key = name, self._device
        entry = self._tables.get(key)
        if entry is None or entry[0] != stamp:
            with with_graph():
                entry = self._tables[key] = stamp, make()
        return entry[1]

    @cached_property
    def _given_stamp(self) -> list[tuple[int, int]]:
        """It changes with the targets that the user gave."""
        tensors = (x for moments in self._objective.targets.values() for x in moments[1:])
        return [(id(x), 0 if x.is_inference() else tensor_version(x)) for x in tensors]

    @cached_property
    def _target(self) -> Table:
        given = self._objective.targets

        def move() -> tuple[dict[str, Moments], dict[str, Moments]]:
            """The originals are kept too, so that the ids in the stamp stay theirs."""
            moved = {
                name: Moments(count, to_device(mean, self._device), to_device(var, self._device))
                for name, (count, mean, var) in given.items()
            }
            return moved, dict(given)

        moved, _ = self._kept("targets", self._given_stamp, move)
        return self.layout.table(self._targets | moved).detach()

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
        calls = [call for some in by_replica for call in some]
        if name in self._row_faults:
            raise ValueError(
                f"the first axis of layer {name!r} {self._row_faults[name]}. Give the layer a "
                "view that returns (samples, channels, ...), or leave it out"
            )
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
            parts = {name: some[index] for name, some in rounds.items() if index < len(some)}
            table = self.layout.table({k: self._joined(v) for k, v in parts.items()}, count)
            if not self.is_even:
                counts = [_value_counts(parts.get(name), count) for name in self.layout.sizes]
                table = table._replace(count=to_device(torch.stack(counts, 1), self._device))
            tables.append(table)
        return tables[0] if len(tables) == 1 else self.layout.pool(stack(tables))

    @cached_property
    def is_even(self) -> bool:
        """Whether each layer saw as many values of one sample as of any other."""
        counts: dict[str, int] = {}
        return all(
            counts.setdefault(name, call.moments.count) == call.moments.count
            for replica in self._replicas.values()
            for name, calls in replica.calls.items()
            for call in calls
        )

    def _joined(self, parts: list[Moments]) -> Moments:
        def joined(column: list[Tensor]) -> Tensor:
            column = [without_stale_tangent(x).to(self._device) for x in column]
            return column[0] if len(column) == 1 else torch.cat(column)

        means, variances = [part.mean for part in parts], [part.var for part in parts]
        return Moments(parts[0].count, joined(means), joined(variances))

    def pooled_rows(self, samples: Table, index: Tensor, rows: int) -> Table:
        """``rows`` rows. Each pools the ``samples`` that ``index``, on the CPU, puts in it."""
        index = to_device(index, self._device)
        return self.layout.group(samples, index, rows, is_even=self.is_even)

    def check_labels(self, labels: Sequence[int]) -> None:
        if not self._objective.targets.classes or self._objective.scope != "global":
            raise ValueError("labels need targets recorded with by_class=True, and scope='global'")
        if unknown := set(labels) - {NO_CLASS, *self._objective.targets.classes}:
            raise ValueError(
                f"the targets have no class {min(unknown)}. Record them with by_class=True on data "
                f"that has it, or give its samples the label {NO_CLASS}"
            )

    def classes(self, labels: Sequence[int]) -> list[int]:
        """The classes that get a row in the collective, which are the same on every rank."""
        self.check_labels(labels)
        known, present = [NO_CLASS, *self._objective.targets.classes], set(labels)
        is_present = [label in present for label in known]
        if self._group.communicates:
            if len(known) * len(self.layout.layer) <= _SMALL_MESSAGE:
                return known
            is_present = gather(self._tensor(is_present), self._group).any(0).tolist()
        return [label for label, flag in zip(known, is_present, strict=True) if flag] or known[:1]

    def local(self, labels: Sequence[int] = (), classes: Sequence[int] | None = None) -> Local:
        """The moments of this process: whole, or with a row for each of ``classes``."""
        if classes is None:
            return self.pool(list(self.replicas.values()))
        index = _places(labels, classes)
        samples = to_device(index.bincount(minlength=len(classes)).double(), self._device)
        return Local(self.pooled_rows(self.samples(len(labels)), index, len(classes)), samples)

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
            row = Table(*(column.clone() for column in table))  # a view would keep all rows alive
            if not row.var.isfinite().all():
                continue
            moments = self.layout.seen(row, torch.float64)
            if label is None:
                new.update(moments)
            elif moments:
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
        if not self._group.communicates:
            return [column.unsqueeze(0) for column in columns]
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
            self.check_has_run()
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

    def check_has_run(self) -> None:
        if not self.has_run:
            raise RuntimeError(
                "no BatchNorm layer ran during the recording, nor any other that is measured. "
                "Call the model inside `with stats:`"
            )

    def without_classes(self, batch: Local) -> Local:
        return Local(self.layout.pool(batch.table), batch.samples.sum())

    def class_targets(self, labels: Sequence[int] | Tensor) -> Table:
        """A row for each label. A class with no target at a layer takes the whole data's."""
        classes, layout = self._objective.targets.classes, self.layout

        def all_rows() -> Table:
            means = (moments.mean for layers in classes.values() for moments in layers.values())
            is_double = any(mean.dtype == torch.float64 for mean in means)
            dtype = torch.float64 if is_double else torch.float32  # a thousand rows are large
            rows = (layout.table(layers).detach() for layers in ({}, *classes.values()))
            return stack([Table(row.count, row.mean.to(dtype), row.var.to(dtype)) for row in rows])

        table = self._kept("classes", (layout.sizes, list(classes)), all_rows)
        index = to_device(_places(labels, [NO_CLASS, *classes]), self._device)
        count, mean, var = (column.index_select(0, index) for column in table)
        has_target = (count > 0).index_select(1, layout.layer)
        whole = self._target
        return Table(count, mean.where(has_target, whole.mean), var.where(has_target, whole.var))

    def by_class_or_whole(self, by_class: Tensor, whole: Callable[[], Tensor]) -> Tensor:
        """Running statistics know no classes, so those layers take the loss of the whole batch."""
        has_classes = [name in self._objective.targets for name in self.layout.sizes]
        if all(has_classes):
            return by_class
        return by_class.where(self._tensor(has_classes) > 0, whole())

    def _class_losses(self, batch: Local, classes: Sequence[int], whole: Tensor) -> Tensor:
        carried, total = self._with_history(batch, classes)
        if self._objective.carry:
            rows = carried._replace(count=total).detach()
            self._carried |= {label: rows.row(index) for index, label in enumerate(classes)}
        losses = self.losses(carried, self.class_targets(classes))
        average = losses.sum(0) / (batch.samples > 0).sum().clamp(min=1)
        return self.by_class_or_whole(average, lambda: whole)
