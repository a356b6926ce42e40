"""What the hooks see between entering and leaving a recorder, sorted by replica."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinv.execution.global_modes import outside_checkpoints
from deepinv.statistics.layers import Layer, device_of, running_statistics
from deepinv.statistics.moments import Moments, measure
from deepinv.torch_internals import (
    buffer_table,
    graph_task_id,
    is_forward_grad_enabled,
    is_replica,
    running_ddp,
)


class ReplicaKey(NamedTuple):
    """A replica's device, and its place among the replicas there, in order of arrival."""

    device: torch.device
    index: int  # type: ignore[assignment]


@dataclass(eq=False)
class Replica:
    """The calls of one copy of the model."""

    device: torch.device
    thread: threading.Thread
    is_copy: bool
    samples: int = 0
    calls: dict[str, list[Moments]] = field(default_factory=dict)
    # Buffer tables tell copies of a layer apart: replicas have their own, a jvp's shadows do not.
    tables: dict[str, object] = field(default_factory=dict)


class Recording:
    """One ``with`` block. Any thread may add to it."""

    def __init__(self, layers: list[Layer], targets: Mapping[str, Moments]) -> None:
        self.layers = layers
        self.owner = threading.current_thread()
        self.grad_enabled = torch.is_grad_enabled()
        self.targets = dict(targets)
        self.cache: Any = None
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
        x: Tensor,
        contested: bool,
        moments: Moments | None = None,
    ) -> None:
        """Count a call of ``module``, which is ``layer`` or a copy of it, on the input ``x``."""
        if graph_task_id() not in (-1, self._graph_task):
            return  # a backward pass is recomputing a checkpointed segment
        # Forward mode is off only inside an autograd.Function, and in inference mode.
        in_function = not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())
        if moments is None:
            with outside_checkpoints():
                moments = measure(layer.channels_first(x))
        with self._lock:
            if in_function and self.grad_enabled and not torch.is_grad_enabled():
                self.reentrant_layer = layer.name
            self.contested |= contested
            self.cache, self.ddp = None, self.ddp or running_ddp()
            self.keep_target(layer, module)
            replica = self._replica(layer.name, module, x.device)
            replica.tables[layer.name] = buffer_table(module)
            replica.calls.setdefault(layer.name, []).append(moments)
            if layer.name == next(iter(replica.calls)):
                replica.samples += len(x)

    def saw(self, layer: Layer) -> bool:
        return any(layer.name in replica.calls for replica in self._replicas)

    def keep_target(self, layer: Layer, module: nn.Module) -> None:
        if layer.name not in self.targets:
            self.targets[layer.name] = Moments(0, *running_statistics(module))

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
        self._replicas.append(Replica(device, thread, is_copy))
        return self._replicas[-1]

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
        return next(own, None) or device_of(self.layers[0].module)
