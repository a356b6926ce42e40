"""One verdict on a whole folder, from the reports on its windows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from deepinv.execution.state import State
from deepinv.statistics.drift import DriftMonitor, DriftReport, Ids


class FolderDrift:
    """A folder has drifted if chance would rarely give as many alarms: at the false-alarm rate.

    ``latest`` is what to log of the last batch: the highest score of the windows that it completed.
    """

    def __init__(self, monitor: DriftMonitor) -> None:
        self.monitor = monitor
        self.scores: list[float] = []
        self.latest: dict[str, float] = {}
        self._moved: Counter[str] = Counter()

    @contextmanager
    def watch(self, images: int, ids: Ids | None = None) -> Iterator[list[DriftReport]]:
        """As ``DriftMonitor.watch``, on a batch of this rank's ``images``."""
        with self.monitor.watch(images, ids=ids) as reports:
            yield reports
        scores = [report.score for report in reports]
        self.scores += scores
        self._moved.update(name for report in reports for name in report.layers)
        self.latest = {}
        if scores:
            self.latest = {
                "drift/score": max(scores),
                "drift/threshold": self.monitor.threshold,
                "drift/window": len(self.scores),
            }

    def summary(self) -> dict[str, Any]:
        monitor, windows = self.monitor, len(self.scores)
        alarms, rate = sum(not x <= monitor.threshold for x in self.scores), monitor.false_alarms
        law = torch.distributions.Binomial(windows, torch.tensor(rate, dtype=torch.float64))
        chance = float(law.log_prob(torch.arange(alarms, windows + 1).double()).exp().sum())
        drifted = chance <= rate * (1 + 1e-9)
        layers = [name for name, _ in self._moved.most_common()] if drifted else []
        reason = (
            f"{alarms} of {windows} windows of {monitor.window} images raised the alarm, where "
            f"chance explains about {windows * rate:.2g}"
        )
        if layers:
            reason += f". Most moved: {', '.join(layers[:3])}"
        return {
            "verdict": "drifted" if drifted else "steady",
            "verdict_reason": reason,
            "drift": {
                "drifted": drifted,
                "alarms": alarms,
                "threshold": monitor.threshold,
                "scores": self.scores,
                "layers": layers,
            },
        }

    def state_dict(self) -> State:
        return {"scores": self.scores, "moved": dict(self._moved), **self.monitor.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.scores, self._moved = list(state["scores"]), Counter(state["moved"])
        self.monitor.load_state_dict(state)
