"""Statistics that span several passes: a batch in parts or with a history, and a whole set."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.distributed.group import Group
from deepinv.execution.state import State
from deepinv.statistics.layers import Layer, device_of
from deepinv.statistics.moments import Moments, pool
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.recording import Recording
from deepinv.statistics.reduction import Layout, Reduction, Table

Part = list[Tensor]


def _moments_of_calls(recording: Recording) -> dict[str, list[Moments]]:
    """The calls of a plain module, which is one replica."""
    replicas = list(recording.replicas().values())
    return replicas[0].calls if replicas else {}


class BatchStatistics(FeatureStatistics):
    """A recorder for a plain module, with micro-batches and statistics carried between batches.

    The loss couples all samples, so a batch in parts takes two passes. ``survey`` measures every
    part without a graph, and holds the moments as leaves, which the backward pass of ``loss()``
    fills with gradients. ``replay`` then measures each part again, and pulls those gradients back.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        self._history: Mapping[str, Moments] = {}
        self._history_share = 0.0

    def carry(self, history: Mapping[str, Moments], share: float) -> None:
        """From now on, pool the batch with ``history``, which makes up ``share`` of the values.

        The gradient is divided by the batch's own share, so that one weight suits any history.
        """
        self._history, self._history_share = history, share

    @property
    def layers(self) -> list[Layer]:
        """Those of the open recording, or none outside one."""
        return self._recording().layers if self._router.open else []

    def add(self, layer: Layer, images: Tensor, moments: Moments) -> None:
        """Count a call of ``layer`` on ``images`` that no hook saw."""
        self._router.route(layer, layer.module, images, moments)

    def _reduce(self, recording: Recording, group: Group) -> Reduction:
        reduction = super()._reduce(recording, group)
        if self._history:
            past = reduction.table_of(self._history)
            reduction.adjust = partial(_blend, past, self._history_share, reduction.layout)
        return reduction

    @contextmanager
    def survey(self, parts: list[Part]) -> Iterator[Any]:
        """Record with no graph. Call what this yields after each part, to fill ``parts``."""
        done: dict[str, int] = {}

        def end_part() -> None:
            calls = _moments_of_calls(self._recording())
            fresh = [one for name in sorted(calls) for one in calls[name][done.get(name, 0) :]]
            parts.append([leaf.requires_grad_() for one in fresh for leaf in one[1:]])
            done.update({name: len(calls[name]) for name in calls})

        with self, torch.no_grad():
            yield end_part

    @contextmanager
    def replay(self, part: Part, losses: list[Tensor]) -> Iterator[None]:
        """Add to ``losses`` a scalar with the gradient that ``loss()`` has in this part."""
        surveyed = self._recording()
        try:
            with self:
                yield
            calls = _moments_of_calls(self._recording())
            again = [value for name in sorted(calls) for one in calls[name] for value in one[1:]]
            losses.append(_pulled_back(part, again))
        finally:
            self._router.per_thread.latest = surveyed


def _pulled_back(leaves: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    pairs = [pair for pair in zip(leaves, values, strict=True) if pair[0].grad is not None]
    gradient = torch.cat([leaf.grad for leaf, _ in pairs])  # type: ignore[misc]
    return (gradient * torch.cat([value for _, value in pairs])).sum()


def _blend(past: Table, share: float, layout: Layout, batch: Table) -> Table:
    weight = (share * (past.count > 0).double())[layout.layer]
    mean, var = (x.detach() + (x - x.detach()) / (1 - weight) for x in batch[1:])
    spread = weight * (1 - weight) * (mean - past.mean).square()
    return Table(batch.count, mean.lerp(past.mean, weight), var.lerp(past.var, weight) + spread)


class RunningMoments:
    """The moments and gaps of a set of images, accumulated over batches.

    Earlier batches keep at most the share ``memory``: 1 weighs all values alike.
    """

    def __init__(
        self,
        model: nn.Module,
        group: Group,
        targets: Mapping[str, Moments] | None = None,
        memory: float = 1.0,
        divergence: str = "kl",
    ) -> None:
        self._recorder = FeatureStatistics(
            model, divergence=divergence, targets=targets, **group.options
        )
        self.memory, self._device = memory, device_of(model)
        self.moments: dict[str, Moments] = {}
        self.gaps: dict[str, float] = {}

    @contextmanager
    def record(self) -> Iterator[None]:
        """Add the model's calls in this block, on all ranks. Every rank must enter it."""
        try:
            with torch.no_grad(), self._recorder:
                yield
            reduction = self._recorder._reduction()
            batch = reduction.layout.split(reduction.merged.table, torch.float64)
            for name, new in zip(reduction.names, batch, strict=True):
                if new.count:
                    self.moments[name] = self._pooled(self.moments.get(name), new)
            gaps = reduction.losses(reduction.table_of(self.moments)).tolist()
            pairs = zip(reduction.names, gaps, strict=True)
            self.gaps = {name: gap for name, gap in pairs if name in self.moments}
        finally:
            self._recorder.close()

    def _pooled(self, old: Moments | None, new: Moments) -> Moments:
        if old is None:
            return new
        if old.count > self.memory * (old.count + new.count):
            old = old._replace(count=round(new.count * self.memory / (1 - self.memory)))
        return pool([old, new], new.mean.device)

    def state_dict(self) -> State:
        return {"moments": {k: list(one) for k, one in self.moments.items()}, "gaps": self.gaps}

    def load_state_dict(self, state: State) -> None:
        self.gaps = state["gaps"]
        self.moments = {
            name: Moments(count, mean.to(self._device), var.to(self._device))
            for name, (count, mean, var) in state["moments"].items()
        }

    @property
    def gap(self) -> float:
        """The mean over layers of the divergence."""
        return sum(self.gaps.values()) / len(self.gaps)
