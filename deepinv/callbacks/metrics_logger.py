"""Decide which steps are logged, and merge the ranks' values into one row for each."""

import math
import time
from collections.abc import Callable
from statistics import fmean

from deepinv.callbacks.base import Callback, Job, Row, StepMetrics
from deepinv.callbacks.non_finite_check import not_finite
from deepinv.distributed.collectives import all_gather_objects

_MOST_ROWS = 4000


class MetricsLogger(Callback):
    """Logs the first step, the last and every ``log_every``-th. It raises ``on_metrics``."""

    def __init__(self, log_every: int, eval_every: int) -> None:
        self._log_every, self._eval_every = log_every, eval_every

    def on_start(self, job: Job) -> None:
        self._job, self._last = job, (job.done, time.perf_counter())

    def on_step(self, step: int, metrics: Callable[[bool], StepMetrics], log: bool = False) -> None:
        job = self._job
        job.done = step
        evaluates = step % self._eval_every == 0 or step == job.steps
        if not (log or evaluates or step == 1 or step % self._log_every == 0):
            return
        values, gallery = metrics(evaluates)
        job.callbacks.on_sync()
        row = self._merged({name: float(value) for name, value in values.items()}, step)
        (before, then), now = self._last, time.perf_counter()
        row["throughput/steps_per_second"] = rate = (step - before) / (now - then)
        row["throughput/images_per_second"] = rate * job.batch_size
        self._last = step, now
        job.gaps = {name[4:]: gap for name, gap in row.items() if name.startswith("gap/")}
        job.gallery = gallery or job.gallery
        if len(job.rows) >= _MOST_ROWS:
            del job.rows[1::2]
        job.rows.append(row)
        job.callbacks.on_metrics(row, gallery)

    def _merged(self, own: Row, step: int) -> Row:
        """For each name, the mean over the ranks that report it."""
        ranks = all_gather_objects(own, self._job.context.world.host_group)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        reports = {name: [rank[name] for rank in ranks if name in rank] for name in names}
        if broken := [name for name, seen in reports.items() if not all(map(math.isfinite, seen))]:
            raise not_finite([name for name in broken if name.startswith("loss/")] or broken, step)
        means = {k: seen[0] if len(set(seen)) == 1 else fmean(seen) for k, seen in reports.items()}
        return {"step": step, **means}
