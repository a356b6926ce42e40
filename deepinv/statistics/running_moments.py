"""The moments of a whole set of images, gathered batch by batch in constant memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from deepinv.distributed.group import Group
from deepinv.execution.state import State
from deepinv.statistics.layers import device_of
from deepinv.statistics.moments import Moments, pool
from deepinv.statistics.recorder import FeatureStatistics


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
            model,
            divergence=divergence,
            targets=targets,
            **group.options,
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
