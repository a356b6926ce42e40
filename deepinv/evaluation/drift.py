"""One verdict on a stream of images, from the reports on its windows."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from deepinv.execution.state import State
from deepinv.statistics.drift import DriftMonitor, DriftReport

_RECENT_WINDOWS = 100  # of an endless stream, whose verdict would otherwise grow ever duller
_KEPT_ALARMS = 100  # the latest, with their layers and names
_UNUSUAL_IMAGES = 8  # named for each alarm


class FolderDrift:
    """A folder has drifted if chance would rarely give as many alarms: at the false-alarm rate.

    If it ``is_endless``, only its recent windows count, and each alarm has its time.

    Attributes:
        scores: Those of the windows that count.
        windows, alarms: How many there have been in all.
        latest: What to log of the last batch: the highest score of the windows that it completed.
        last_window: The ``score``, ``layers``' scores and ``time`` of the last report, if any.
        alarm_lines: A line of JSON for each of the latest alarms.
    """

    def __init__(self, monitor: DriftMonitor, *, is_endless: bool = False) -> None:
        self.monitor, self._is_endless = monitor, is_endless
        self.scores: deque[float] = deque(maxlen=_RECENT_WINDOWS if is_endless else None)
        self.windows = self.alarms = 0
        self.latest: dict[str, float] = {}
        self.last_window: dict[str, Any] = {}
        self.alarm_lines: deque[str] = deque(maxlen=_KEPT_ALARMS)
        self._moved: Counter[str] = Counter()

    @contextmanager
    def watch(self, names: Sequence[str]) -> Iterator[list[DriftReport]]:
        """As ``DriftMonitor.watch``, on a batch of this rank's images with these ``names``."""
        with self.monitor.watch(len(names), ids=names) as reports:
            yield reports
        self._count(reports)

    def finish(self) -> None:
        """The stream has ended. Every rank must call this."""

    def _count(self, reports: Sequence[DriftReport]) -> None:
        self.latest = {}
        if not reports:
            return
        for report in reports:
            self.scores.append(report.score)
            self.windows += 1
            if report.drifted:
                self.alarms += 1
                self._moved.update(report.layers)
                self.alarm_lines.append(self._alarm_line(report))
        last = reports[-1]
        self.last_window = {"score": last.score, "layers": last.layer_scores, "time": last.time}
        self.latest = {
            "drift/score": max(report.score for report in reports),
            "drift/threshold": self.monitor.threshold,
            "drift/window": self.windows,
            "drift/alarms": self.alarms,
        }

    def _alarm_line(self, report: DriftReport) -> str:
        alarm = {
            "window": self.windows,
            "score": report.score,
            "layers": report.layers,
            "most_unusual": report.ids[:_UNUSUAL_IMAGES],
        }
        if self._is_endless:
            alarm["time"] = report.time
        return json.dumps(alarm)

    def _alarms_that_count(self) -> int:
        return sum(not score <= self.monitor.threshold for score in self.scores)

    def has_drifted(self) -> bool:
        windows, alarms = len(self.scores), self._alarms_that_count()
        if not alarms:
            return False
        rate = self.monitor.false_alarms
        law = torch.distributions.Binomial(windows, torch.tensor(rate, dtype=torch.float64))
        chance = float(law.log_prob(torch.arange(alarms, windows + 1).double()).exp().sum())
        return chance <= rate * (1 + 1e-9)

    def summary(self) -> dict[str, Any]:
        monitor, windows = self.monitor, len(self.scores)
        alarms, drifted = self._alarms_that_count(), self.has_drifted()
        layers = [name for name, _ in self._moved.most_common()] if drifted else []
        which = f"the last {windows}" if windows < self.windows else windows
        reason = (
            f"{alarms} of {which} windows of {monitor.window} images raised the alarm, where "
            f"chance explains about {windows * monitor.false_alarms:.2g}"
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
                "scores": list(self.scores),
                "layers": layers,
            },
        }

    def state_dict(self) -> State:
        return {
            "scores": list(self.scores),
            "moved": dict(self._moved),
            "windows": self.windows,
            "alarms": self.alarms,
            "last_window": self.last_window,
            "alarm_lines": list(self.alarm_lines),
            **self.monitor.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.scores.extend(state["scores"])
        self._moved = Counter(state["moved"])
        # Up to version 0.4, a checkpoint had only the scores and the layers.
        self.windows = state.get("windows", len(self.scores))
        self.alarms = state.get("alarms", self._alarms_that_count())
        self.last_window = state.get("last_window", {})
        self.alarm_lines.extend(state.get("alarm_lines", ()))
        self.monitor.load_state_dict(state)
