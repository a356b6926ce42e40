"""What the hooks see between entering and leaving a recorder, sorted by replica."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinv.execution.global_modes import (
    is_transformed,
    outside_checkpoints,
    without_stale_tangent,
)
from deepinv.statistics.layers import Layer, device_of
from deepinv.statistics.moments import Moments, measure, pool, whole_batch
from deepinv.statistics.running_statistics import RunningStatistics
from deepinv.torch_internals import (
    buffer_table,
    graph_task_id,
    is_forward_grad_enabled,
    is_replica,
    place_in_batch,
    running_ddp,
)

_MAX_KEPT = 32  # calls of a layer, and replicas, before those that have no graph are pooled


class ReplicaKey(NamedTuple):
    """A replica's device, and its place among the replicas there, in order of arrival."""

    device: torch.device
    index: int  # type: ignore[assignment]


class Call(NamedTuple):
    """``place`` sorts calls into the order of their samples, which racing replicas lose."""

    place: int
    moments: Moments


@dataclass(eq=False)
class Replica:
    """The calls of one copy of the model."""

    device: torch.device
    thread: threading.Thread
    is_copy: bool
    samples: int = 0
    calls: dict[str, list[Call]] = field(default_factory=dict)
    # Buffer tables tell copies of a layer apart: replicas have their own, a jvp's shadows do not.
    tables: dict[str, object] = field(default_factory=dict)


def _has_graph(calls: list[Call]) -> bool:
    return any(one.mean.requires_grad or is_transformed(one.mean) for _, one in calls)


def pooled(calls: list[Call], device: torch.device) -> Moments:
    parts = [Moments(n, *map(without_stale_tangent, rest)) for _, (n, *rest) in calls]
    return pool([whole_batch(part) for part in parts], device)


class Recording:
    """One ``with`` block. If it ``is_private``, only the code inside the block adds to it.

    A long one stays small by pooling calls, unless it ``keeps`` their ``"samples"``, and by pooling
    finished replicas, unless it keeps those or the ``"replicas"``.
    """

    def __init__(
        self,
        layers: list[Layer],
        targets: Mapping[str, Moments],
        model: nn.Module,
        *,
        keeps: str | None,
        is_private: bool,
        tables: dict[Any, Any],
    ) -> None:
        self.layers, self._model, self._keeps = layers, model, keeps
        self.is_private = is_private
        self.has_missed_a_thread = False  # which ran the model outside any private recording
        self.tables = tables  # which outlast the recording
        self.shapes: dict[str, torch.Size] = {}  # of each layer's first call, as (N, C, ...)
        self.row_faults: dict[str, str] = {}  # why a layer's rows cannot be taken as samples
        self._running = RunningStatistics([x for x in layers if x.name not in targets])
        self.widths = {
            one.name: len(targets[one.name].mean) if one.name in targets else one.channels
            for one in layers
        }
        self.seen_widths: dict[str, int] = {}
        self._is_double = False
        self.owner = threading.current_thread()
        self.grad_enabled = torch.is_grad_enabled()
        self.targets = dict(targets)
        self.objective: Any = None  # the recorder's, as it was at the start
        self.cache: Any = None
        self.groups: Any = None  # the latest losses of groups, until the next of the whole batch
        self.reentrant_layer: str | None = None
        self.contested = False
        self.ddp = running_ddp()
        self.ddp_outputs: list[Tensor] = []
        self._graph_task = graph_task_id()
        self._replicas: list[Replica] = []
        self._lock = threading.Lock()

    def add(
        self,
        layer: Layer,
        module: nn.Module,
        x: Any,
        contested: bool,
        moments: Moments | None = None,
    ) -> None:
        """Count the input or output ``x`` of ``module``, which is ``layer`` or a copy of it."""
        if graph_task_id() not in (-1, self._graph_task):
            return  # a backward pass is recomputing a checkpointed segment
        # Forward mode is off only inside an autograd.Function, and in inference mode.
        in_function = not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())
        if moments is None:
            with outside_checkpoints():
                x = layer.channels_first(x)
                moments = measure(x, layer.per_sample)
        name, width = layer.name, moments.mean.shape[-1]
        with self._lock:
            expected = self.widths.get(name) or self.seen_widths.get(name, width)
            if width != expected:
                raise ValueError(
                    f"the {layer.at} of layer {name!r} has {width} channels, where its target, "
                    f"its class or an earlier call has {expected}. If the channels are on "
                    "another axis, give the layer a view"
                )
            self.seen_widths[name] = width
            self.shapes.setdefault(name, x.shape)
            self._is_double |= moments.mean.dtype == torch.float64
            if in_function and self.grad_enabled and not torch.is_grad_enabled():
                self.reentrant_layer = layer.name
            self.contested |= contested
            self.cache = self.groups = None
            self.ddp = self.ddp or running_ddp()
            self.keep_target(layer, module)
            replica = self._replica(layer.name, module, x.device)
            replica.tables[layer.name] = buffer_table(module)
            calls = replica.calls.setdefault(name, [])
            calls.append(Call(place_in_batch(module), moments))
            if len(calls) > _MAX_KEPT and self._keeps != "samples" and not _has_graph(calls):
                calls[:] = [Call(calls[0].place, pooled(calls, replica.device))]
            if layer.name == next(iter(replica.calls)):
                replica.samples += len(x)

    def saw(self, layer: Layer) -> bool:
        return any(layer.name in replica.calls for replica in self._replicas)

    def keep_target(self, layer: Layer, module: nn.Module) -> None:
        if layer.name not in self.targets and layer.has_own_target:
            self.targets[layer.name] = self._running.before_call(layer.name, module)

    def _replica(self, name: str, module: nn.Module, device: torch.device) -> Replica:
        thread, table = threading.current_thread(), buffer_table(module)
        is_copy = is_replica(module)
        for replica in self._replicas:
            if replica.tables.get(name) is table and (is_copy or replica.thread is thread):
                replica.thread = thread
                return replica
        for replica in reversed(self._replicas):
            if replica.thread is thread and name not in replica.tables:
                return replica
        if len(self._replicas) > _MAX_KEPT and self._keeps is None:
            self._pool_finished_replicas()
        self._replicas.append(Replica(device, thread, is_copy))
        return self._replicas[-1]

    def _pool_finished_replicas(self) -> None:
        """Into one for each device. DataParallel makes new ones for every batch."""
        firsts: dict[torch.device, Replica] = {}
        for replica in list(self._replicas):
            if replica.thread.is_alive() or any(map(_has_graph, replica.calls.values())):
                continue
            if (first := firsts.setdefault(replica.device, replica)) is not replica:
                self._replicas.remove(replica)
                first.samples += replica.samples
                for name, calls in replica.calls.items():
                    calls = first.calls.get(name, []) + calls
                    first.calls[name] = [Call(calls[0].place, pooled(calls, first.device))]

    def replicas(self) -> dict[ReplicaKey, Replica]:
        """The replicas that count. Inside a DataParallel worker, that is the worker alone."""
        replicas = self._replicas
        own = [replica for replica in replicas if replica.thread is self.owner]
        if self.owner is not threading.main_thread() and any(replica.is_copy for replica in own):
            replicas = own
        elif self.contested:
            raise RuntimeError(
                "a thread with no recording ran the model while several threads had one open, so "
                "its calls have no owner. Enter the recorder on every thread, or on one only"
            )
        keyed: dict[ReplicaKey, Replica] = {}
        for replica in replicas:
            index = sum(key.device == replica.device for key in keyed)
            keyed[ReplicaKey(replica.device, index)] = replica
        return keyed

    @property
    def device(self) -> torch.device:
        """Where the entering thread computed, or else where the model is."""
        own = (replica.device for replica in self._replicas if replica.thread is self.owner)
        return next(own, None) or device_of(self._model)

    @property
    def dtype(self) -> torch.dtype:
        """That of the results. A rank that ran nothing goes by its model."""
        tensors = () if self._replicas else (*self._model.parameters(), *self._model.buffers())
        is_double = self._is_double or any(one.dtype == torch.float64 for one in tensors)
        return torch.float64 if is_double else torch.float32
