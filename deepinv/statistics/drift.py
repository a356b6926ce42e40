"""``DriftMonitor``: an alarm for inputs that stop looking like the reference images."""

import copy
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.state import State
from deepinv.files import replacing
from deepinv.modules.inputs import sample_count
from deepinv.statistics.baseline import Baseline, Features, joined, length_of
from deepinv.statistics.baseline import check_reference as check_reference
from deepinv.statistics.batches import (
    Meter,
    are_images_alike,
    batches_of,
    list_of_samples,
    split_batch,
)
from deepinv.statistics.layers import View, views_by_name
from deepinv.statistics.monitor_file import MonitorFile
from deepinv.statistics.origin import Origin, Preprocessing

Ids = Iterable[Any]


class DriftReport(NamedTuple):
    """The verdict on one window. Its ``score`` is about 1 without drift.

    Attributes:
        layers: The layers that moved, the furthest first. It is empty without an alarm.
        time: When the window closed, in seconds since the epoch.
        ids: The window's samples, the most unusual first. One that was given no id has its
            number among all that the monitor has measured, from 0.
    """

    drifted: bool
    score: float
    threshold: float
    layers: list[str]
    layer_scores: dict[str, float]
    time: float
    ids: list[Any]


def _id_list(ids: Ids | None, count: int | None) -> list[Any] | None:
    if ids is None:
        return None
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise ValueError(f"ids must be a list with an entry for each sample, not {ids!r}")
    entries = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else list(ids)
    if count not in (None, len(entries)):
        raise ValueError(f"there are {count} samples, but {len(entries)} ids")
    return entries


class DriftMonitor:
    """Raises an alarm when a window of inputs differs from the reference by more than chance.

    Each sample is described by the mean and deviation of every channel at the measured layers, in
    units of their spread over the reference. A window's score is the mean square of its average,
    as in Neural Mean Discrepancy (Dong et al. 2022). The threshold is a quantile of that score
    over windows drawn from the reference, so the false-alarm rate holds for windows of
    independent samples. With several ranks, every rank must make each call with its own shard,
    which may be empty, and all get the same reports.

    ``save`` writes what it has learned, and ``load`` makes a monitor from that with no reference.
    Copying or pickling a monitor takes its model and its unfinished window along.

    Args:
        model: A module, plain or wrapped. It runs in evaluation mode, and is left as it was.
        reference: Batches of trusted samples, as in ``record_statistics``: at least four windows.
        window: The number of samples in one verdict.
        false_alarms: The share of windows that may raise the alarm without any drift.
        layers, at, view, preprocessing, process_group, sync: As in ``record_statistics``.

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
        preprocessing: Preprocessing | None = None,
        process_group: "ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a positive integer, not {window!r}")
        if not 1e-4 <= false_alarms < 1:
            raise ValueError(f"false_alarms must be from 0.0001 to under 1, not {false_alarms}")
        self._origin = Origin.of(model, preprocessing)
        meter = Meter(model, layers, at=at, view=view, per_sample=True)
        self._start(model, meter, process_group, sync)
        try:
            local = joined(self.measure(x) for x, _ in batches_of(reference))
        finally:
            self.close()
        meter.trust_rows()
        features = joined(all_gather_objects(local, self._group))
        self._baseline = Baseline.learn(features, window, false_alarms)

    def _start(
        self, model: nn.Module, meter: Meter, process_group: "ProcessGroup | None", sync: bool
    ) -> None:
        self._model, self._meter = model, meter
        self._process_group, self._sync = process_group, sync
        self._waiting: list[Features] = []  # the samples of the unfinished window
        self._waiting_ids: list[Any] = []
        self._measured = 0
        self._has_watched = False
        self._random = random.Random(0)
        self._join_ranks()

    def _join_ranks(self) -> None:
        self._group = Group.of(self._process_group, self._sync, self._model)
        self._lock = threading.Lock()

    @property
    def window(self) -> int:
        return self._baseline.window

    @property
    def false_alarms(self) -> float:
        return self._baseline.false_alarms

    @property
    def threshold(self) -> float:
        return self._baseline.threshold

    def write(self, path: Path) -> None:
        """As ``save``, into a draft that the caller puts in place."""
        at = self._meter.layers()[0].at
        views = {k: v for k, v in self._meter.views().items() if k in self._baseline.means}
        MonitorFile(self._baseline, at, views, self._origin).write(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds nothing of any one sample."""
        with replacing(Path(path).expanduser(), os.getpid()) as draft:
            self.write(draft)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        view: View | Mapping[str, View] | None = None,
        preprocessing: Preprocessing | None = None,
        any_model: bool = False,
        process_group: "ProcessGroup | None" = None,
        sync: bool = True,
    ) -> "DriftMonitor":
        """The monitor that ``save`` wrote, with an empty window.

        Args:
            path: The file, or the run folder that holds it as ``monitor.safetensors``.
            model: It must have the weights that the reference was measured with.
            view: Those that are functions, which a file cannot hold.
            preprocessing: If given, it must agree with the one that the monitor was made with.
            any_model: Accept other weights and other preprocessing.
            process_group, sync: As in ``record_statistics``.
        """
        saved = MonitorFile.read(path)
        difference = saved.origin.difference(Origin.of(model, preprocessing))
        if difference and not any_model:
            raise ValueError(
                f"the monitor in {path} was made with {difference}. Make it again, or pass "
                "any_model=True to use it all the same"
            )
        views: dict[str, Any] = saved.views | views_by_name(model, view)
        meter = Meter(model, list(saved.baseline.means), at=saved.at, view=views, per_sample=True)
        for layer in meter.layers():
            channels = len(saved.baseline.means[layer.name]) // 2
            if layer.channels not in (0, channels):
                raise ValueError(
                    f"layer {layer.name!r} has {layer.channels} channels, and {channels} in {path}"
                )
        meter.trust_rows()  # the reference has shown them
        monitor = cls.__new__(cls)
        monitor._start(model, meter, process_group, sync)
        monitor._baseline, monitor._origin = saved.baseline, saved.origin
        return monitor

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = {k: v for k, v in vars(self).items() if k not in ("_lock", "_group")}
            return state | {"_random": copy.copy(self._random)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join_ranks()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DriftMonitor":
        """The copy shares the process group, which cannot be copied."""
        memo[id(self)] = twin = type(self).__new__(type(self))
        memo[id(self._process_group)] = self._process_group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _features(self, count: int | None) -> Features:
        moments = self._meter.samples(count).items()
        return {name: torch.cat((x.mean, x.var.sqrt()), 1) for name, x in moments}

    def measure(self, x: Any) -> Features:
        """Run the model on this rank, and describe each sample by a row for each layer."""
        count = sample_count(x)
        if not count:
            return {}
        self._meter.run(x)
        return self._features(count)

    @contextmanager
    def measuring(self, samples: int) -> Iterator[Features]:
        """As ``measure``, on the calls in the block. The dict is filled when the block ends."""
        features: Features = {}
        with self._meter.recording():
            yield features
        features |= self._features(samples)

    def judge(self, features: Mapping[str, Tensor], ids: Ids | None = None) -> DriftReport:
        """The report on one window of rows from ``measure``."""
        layer_scores, sample_scores = self._baseline.scores(features)
        names = _id_list(ids, self.window) or range(self.window)
        score = sum(layer_scores.values()) / len(layer_scores)
        drifted = not score <= self.threshold  # also if it is NaN
        return DriftReport(
            drifted=drifted,
            score=score,
            threshold=self.threshold,
            layers=self._baseline.moved_layers(layer_scores) if drifted else [],
            layer_scores=layer_scores,
            time=time.time(),
            ids=[names[i] for i in sample_scores.argsort(descending=True, stable=True).tolist()],
        )

    def _add(self, features: Features, ids: list[Any] | None) -> list[DriftReport]:
        """The lists of what waits are replaced and never changed, since a copy may share them."""
        with self._lock:
            shards = all_gather_objects((features, ids, time.time()), self._group)
            for rows, row_ids, _ in shards:
                self._append(rows, row_ids)
            closed = len(self._waiting_ids) // self.window * self.window
            if not closed:
                return []
            rows, all_ids = joined(self._waiting), self._waiting_ids
            self._waiting = [{name: x[closed:].clone() for name, x in rows.items()}]
            self._waiting_ids = all_ids[closed:]
        now, reports = max(clock for _, _, clock in shards), []
        for start in range(0, closed, self.window):
            span = slice(start, start + self.window)
            report = self.judge({name: x[span] for name, x in rows.items()}, all_ids[span])
            reports.append(report._replace(time=now))
        return reports

    def _append(self, features: Features, ids: list[Any] | None) -> None:
        """What does not fit is refused here, before it can spoil the window of other requests."""
        count = length_of(features)
        if not count:
            return
        widths = {name: x.shape[1] for name, x in features.items()}
        learned = {name: len(mean) for name, mean in self._baseline.means.items()}
        if widths != learned:
            names = sorted({name for name, _ in widths.items() ^ learned.items()})
            raise ValueError(
                f"the layers {names} run for only some batches, or change their channels. Leave "
                "them out"
            )
        numbers = range(self._measured, self._measured + count)
        self._waiting = [*self._waiting, features]
        self._waiting_ids = [*self._waiting_ids, *(numbers if ids is None else ids)]
        self._measured += count

    def update(self, batch: Any, *, ids: Ids | None = None) -> list[DriftReport]:
        """Run the model on ``batch``, and report on each window that it completes.

        ``ids`` has a name of any kind for each sample, which the reports give back.
        """
        if isinstance(batch, list) and len(batch) > 1 and are_images_alike(batch):
            raise list_of_samples(batch)
        x, _ = split_batch(batch)
        names = _id_list(ids, sample_count(x))
        return self._add(self.measure(x), names)

    @contextmanager
    def watch(
        self, samples: int | None = None, *, ids: Ids | None = None, share: float = 1.0
    ) -> Iterator[list[DriftReport]]:
        """As ``update``, on the calls of the model that the code in the block makes anyway.

        Blocks may be open on several threads and in several async tasks. A block follows its code
        across ``await`` and into ``asyncio.to_thread``, as context variables do. The list that it
        yields gets the reports when the block ends.

        Args:
            samples: Their number, if every measured layer sees each of them more than once.
            ids: A name for each sample, which the reports give back.
            share: The chance that this block is measured. The others cost next to nothing.
        """
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share}")
        names = _id_list(ids, samples)
        reports: list[DriftReport] = []
        if self._has_watched and self._random.random() >= share:
            yield reports
            reports += self._add({}, None)  # the other ranks may have measured
            return
        with self._meter.recording() as recording:
            yield reports
        features = self._features(samples if names is None else len(names))
        if not (features or self._has_watched) and recording.has_missed_a_thread:
            raise RuntimeError(
                "the model ran on a thread that does not share this block's context, so nothing "
                "was measured. Use asyncio.to_thread, or open the block on that thread"
            )
        self._has_watched |= bool(features)
        reports += self._add(features, names)

    def state_dict(self) -> State:
        """The samples of the unfinished window."""
        with self._lock:
            waiting = joined(self._waiting)
            return {"waiting": waiting, "ids": self._waiting_ids, "measured": self._measured}

    def load_state_dict(self, state: State) -> None:
        waiting = {name: x.cpu() for name, x in state["waiting"].items()}
        count = length_of(waiting)
        with self._lock:
            self._waiting = [waiting]
            self._waiting_ids = list(state.get("ids", range(count)))  # version 0.4 saved none
            self._measured = state.get("measured", count)

    def close(self) -> None:
        """Take the hooks off the model. The next batch puts them back."""
        self._meter.close()
