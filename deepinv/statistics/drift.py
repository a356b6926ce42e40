"""``DriftMonitor``: an alarm for inputs that stop looking like the reference images."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.state import State
from deepinv.modules.inputs import sample_count
from deepinv.statistics.batches import Meter, batches_of, split_batch
from deepinv.statistics.layers import View
from deepinv.statistics.random_windows import RandomWindows

Features = dict[str, Tensor]  # by layer, a row for each sample
_EXCEEDING_DRAWS = 100  # simulated windows above the threshold
# The true rate varies with the reference, up to twice its mean, so the threshold aims lower.
_MARGIN = 2 / 3
_LEAST_SPREAD = 1e-3  # of a feature, as a share of the typical one at its layer


class DriftReport(NamedTuple):
    """The verdict on one window. Its ``score`` is about 1 without drift.

    ``layers`` names the layers that moved, the furthest first, and is empty without an alarm.
    """

    drifted: bool
    score: float
    threshold: float
    layers: list[str]
    layer_scores: dict[str, float]


def _joined(parts: Iterable[Features]) -> Features:
    some = [part for part in parts if part]
    if names := {name for part in some for name in part.keys() ^ some[0].keys()}:
        raise ValueError(f"the layers {sorted(names)} run for only some batches. Leave them out")
    return {name: torch.cat([part[name] for part in some]) for name in (some[0] if some else ())}


def _length(features: Features) -> int:
    return len(next(iter(features.values()), ()))


def check_reference(count: int, window: int) -> None:
    if count < (fewest := max(4 * window, 20)):
        raise ValueError(
            f"the reference has {count} samples, and a threshold for windows of {window} needs at "
            f"least {fewest}. Give more, or lower the window"
        )


class DriftMonitor:
    """Raises an alarm when a window of inputs differs from the reference by more than chance.

    Each sample is described by the mean and deviation of every channel at the measured layers, in
    units of their spread over the reference. A window's score is the mean square of its average,
    as in Neural Mean Discrepancy (Dong et al. 2022). The threshold is a quantile of that score
    over windows drawn from the reference, so the false-alarm rate holds for windows of
    independent samples. With several ranks, every rank must make each call with its own shard,
    which may be empty, and all get the same reports.

    Args:
        model: A module, plain or wrapped. It runs in evaluation mode, and is left as it was.
        reference: Batches of trusted samples, as in ``record_statistics``: at least four windows.
        window: The number of samples in one verdict.
        false_alarms: The share of windows that may raise the alarm without any drift.
        layers, at, view, process_group, sync: As in ``record_statistics``.

    Example:
        >>> monitor = DriftMonitor(nn.BatchNorm2d(3), [torch.rand(200, 3, 4, 4)], window=16)
        >>> [report.drifted for report in monitor.update(0.5 * torch.rand(40, 3, 4, 4))]
        [True, True]
    """

    def __init__(
        self,
        model: nn.Module,
        reference: Iterable[Any],
        window: int = 64,
        false_alarms: float = 0.01,
        *,
        layers: str | Sequence[str] | None = None,
        at: str = "input",
        view: View | Mapping[str, View] | None = None,
        process_group: "ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a positive integer, not {window!r}")
        if not 1e-4 <= false_alarms < 1:
            raise ValueError(f"false_alarms must be from 0.0001 to under 1, not {false_alarms}")
        self.window, self.false_alarms = window, false_alarms
        self._meter = Meter(model, layers, at=at, view=view, per_sample=True)
        self._group, self._lock = Group.of(process_group, sync, model), threading.Lock()
        self._waiting: Features = {}
        try:
            own = _joined(self.measure(x) for x, _ in batches_of(reference))
        finally:
            self.close()
        self._learn(_joined(all_gather_objects(own, self._group)))

    def _learn(self, reference: Features) -> None:
        count, window = _length(reference), self.window
        check_reference(count, window)
        if broken := [name for name, x in reference.items() if not x.isfinite().all()]:
            raise ValueError(f"the reference is not finite at layer {broken[0]!r}")
        # Sorted, so that the draws do not depend on how the ranks shared the samples.
        order = sum(x.double().sum(1) for x in reference.values()).argsort()  # type: ignore[union-attr]
        windows = RandomWindows(count, window, math.ceil(_EXCEEDING_DRAWS / self.false_alarms))
        level = 1 - _MARGIN * self.false_alarms
        self._units, self._limits, total = {}, {}, torch.zeros(())
        for name, x in reference.items():
            var, mean = torch.var_mean(x.double(), 0, correction=0)
            floor = _LEAST_SPREAD**2 * var.mean() + 1e-10 * mean.square() + 1e-30
            self._units[name] = mean, (var + floor).sqrt()
            # Each sample in the units of the others, as a new sample would be.
            others = (var - (x - mean).square() / (count - 1)).clamp(min=0) * count / (count - 1)
            rows = ((x - mean) / (others + floor).sqrt() * count / (count - 1)).to(x.dtype)
            # A new window also differs from the reference by the reference's own error.
            scores = windows.scores(rows[order]) * (1 + window / count)
            self._limits[name] = float(scores.quantile(level))
            total = total + scores
        self.threshold = float(total.quantile(level)) / len(reference)

    def _features(self, count: int | None) -> Features:
        moments = self._meter.samples(count).items()
        return {name: torch.cat((x.mean, x.var.sqrt()), 1).cpu() for name, x in moments}

    def measure(self, x: Any) -> Features:
        """Run the model on this rank, and describe each sample by a row for each layer."""
        if not (count := sample_count(x)):
            return {}
        self._meter.run(x)
        return self._features(count)

    def judge(self, features: Mapping[str, Tensor]) -> DriftReport:
        """The report on one window of rows from ``measure``."""
        if {k: len(x) for k, x in features.items()} != dict.fromkeys(self._units, self.window):
            raise ValueError(
                f"a window needs {self.window} samples at each of the layers {list(self._units)}"
            )
        shifts = {k: (features[k].double().mean(0) - m) / s for k, (m, s) in self._units.items()}
        scores = {name: self.window * float(x.square().mean()) for name, x in shifts.items()}
        score = sum(scores.values()) / len(scores)
        excess = {name: one / (self._limits[name] or 1) for name, one in scores.items()}
        ranked = sorted(excess, key=excess.__getitem__, reverse=True)
        moved = [name for name in ranked if not excess[name] <= 1] or ranked[:1]
        drifted = not score <= self.threshold  # also if it is NaN
        return DriftReport(drifted, score, self.threshold, moved if drifted else [], scores)

    def _add(self, features: Features) -> list[DriftReport]:
        with self._lock:
            rows = _joined([self._waiting, *all_gather_objects(features, self._group)])
            done = _length(rows) // self.window * self.window
            self._waiting = {name: x[done:].clone() for name, x in rows.items()}
        spans = (slice(start, start + self.window) for start in range(0, done, self.window))
        return [self.judge({name: x[span] for name, x in rows.items()}) for span in spans]

    def update(self, batch: Any) -> list[DriftReport]:
        """Run the model on ``batch``, and report on each window that it completes."""
        return self._add(self.measure(split_batch(batch)[0]))

    @contextmanager
    def watch(self, samples: int | None = None) -> Iterator[list[DriftReport]]:
        """As ``update``, on the calls of the model that this thread makes in the block anyway.

        The list that it yields gets the reports when the block ends. Give the number of
        ``samples`` if every measured layer sees each of them more than once.
        """
        reports: list[DriftReport] = []
        with self._meter:
            yield reports
        reports += self._add(self._features(samples))

    def state_dict(self) -> State:
        """The samples of the unfinished window."""
        return {"waiting": self._waiting}

    def load_state_dict(self, state: State) -> None:
        self._waiting = {name: x.cpu() for name, x in state["waiting"].items()}

    def close(self) -> None:
        """Take the hooks off the model. The next batch puts them back."""
        self._meter.close()
