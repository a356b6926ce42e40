"""The verdict on a stream that cannot be shuffled, from a random sample of its images."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.evaluation.drift import FolderDrift
from deepinv.execution.state import PerRank, State
from deepinv.statistics.baseline import Features, joined
from deepinv.statistics.drift import DriftMonitor, DriftReport

_Lot = tuple[bytes, str]  # an image's place in the random order, and its name


class SampledDrift(FolderDrift):
    """Keeps the features of the ``size`` images whose names hash lowest, and tests them at the end.

    So its windows depend on the ``seed`` alone, and not on the stream's order or on the ranks.
    """

    def __init__(self, monitor: DriftMonitor, size: int, seed: int, group: Group) -> None:
        super().__init__(monitor)
        self._size, self._seed, self._group = size, seed, group
        self._rows: dict[_Lot, Features] = {}  # each with one row
        self._highest: _Lot | None = None  # that can still be among the lowest

    def _lot(self, name: str) -> _Lot:
        return hashlib.blake2b(os.fsencode(f"{self._seed} {name}"), digest_size=8).digest(), name

    def _add(self, names: Sequence[str], features: dict[str, Tensor]) -> None:
        for index, lot in enumerate(map(self._lot, names)):
            if self._highest is None or lot <= self._highest:
                self._rows[lot] = {k: x[index : index + 1].clone() for k, x in features.items()}

    def _keep_lowest(self) -> None:
        """Of all ranks together."""
        lots = sorted(chain(*all_gather_objects(list(self._rows), self._group)))
        if len(lots) > self._size:
            self._highest = highest = lots[self._size - 1]
            self._rows = {lot: row for lot, row in self._rows.items() if lot <= highest}

    @contextmanager
    def watch(self, names: Sequence[str]) -> Iterator[list[DriftReport]]:
        with self.monitor.measuring(len(names)) as features:
            yield []
        self._add(names, features)
        if sum(all_gather_objects(len(self._rows), self._group)) > 1.25 * self._size:
            self._keep_lowest()

    def _local_sample(self) -> tuple[list[str], Features]:
        return [name for _, name in self._rows], joined(self._rows.values())

    def finish(self) -> None:
        self._keep_lowest()
        ranks = all_gather_objects(self._local_sample(), self._group)
        names = [name for local_names, _ in ranks for name in local_names]
        features = joined(local_features for _, local_features in ranks)
        order = sorted(range(len(names)), key=lambda index: self._lot(names[index]))
        window, reports = self.monitor.window, []
        for start in range(0, len(order) - window + 1, window):
            members = order[start : start + window]
            rows = {layer: x[members] for layer, x in features.items()}
            reports.append(self.monitor.judge(rows, [names[index] for index in members]))
        self._count(reports)

    def state_dict(self) -> State:
        return {"sample": PerRank(list(self._local_sample()))}

    def load_state_dict(self, state: State) -> None:
        for names, features in state["sample"][self._group.rank :: self._group.size]:
            self._add(names, features)
