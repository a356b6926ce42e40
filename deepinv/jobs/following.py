"""The loop of an inspection that stays up, and keeps its run folder and its metrics current."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import NamedTuple

from deepinv.distributed.collectives import broadcast_object
from deepinv.files import Writer
from deepinv.images.inbox_stream import InboxStream
from deepinv.jobs.inspection import Inspection
from deepinv.jobs.job import Job
from deepinv.statistics.drift import DriftReport

_MIN_SECONDS_BETWEEN_SAVES = 1.0
_WORK_PER_SAVE = 10  # after a save, the next waits for this many times as long as it took
_NAMES_IN_ALARM = 3  # of layers, and of images


def _alarm_text(report: DriftReport) -> str:
    when = datetime.fromtimestamp(report.time).astimezone().isoformat(timespec="seconds")
    layers = ", ".join(report.layers[:_NAMES_IN_ALARM])
    images = ", ".join(repr(name) for name in report.ids[:_NAMES_IN_ALARM])
    return (
        f"alarm at {when}: score {report.score:.2f}, threshold {report.threshold:.2f}. Most moved: "
        f"{layers}. Most unusual: {images}"
    )


class _Contents(NamedTuple):
    """What the files of an inspection cover at one time."""

    images: int
    alarms: int
    unreadable: list[str]


class Follower:
    """Measures the images that arrive in a ``stream``, and saves the job every so often.

    ``on_saved`` is called after each save, to update ``/metrics``. Those then show only what is on
    the disk, so no counter falls back after a kill. Prometheus would take that for a reset, and
    count every earlier alarm again.
    """

    def __init__(
        self, inspection: Inspection, stream: InboxStream, job: Job, on_saved: Callable[[], None]
    ) -> None:
        self._inspection = inspection
        self._stream = stream
        self._job = job
        self._on_saved = on_saved
        self._saved_counts: tuple[int, int] | None = None  # of images and of unreadable files
        self._next_save = 0.0
        self._written: _Contents | None = None

    def _take_changed_files(self) -> dict[str, Writer]:
        """The files that have changed since the last call. The first call gives all of them."""
        inspection, written = self._inspection, self._written
        current = _Contents(
            images=self._stream.images,
            alarms=inspection.drift.alarms if inspection.drift else 0,
            unreadable=list(self._stream.unreadable.causes),
        )
        files: dict[str, Writer] = {}
        if written is None:
            files |= inspection.monitor_file()
        if written is None or current.images != written.images:
            files |= inspection.moments_file()
        if written is None or current.alarms != written.alarms:
            files |= inspection.alarms_file()
        if written is None or current.unreadable != written.unreadable:
            files |= inspection.unreadable_file()
        self._written = current
        return files

    def _save_if_due(self) -> None:
        counts = self._stream.images, len(self._stream.unreadable)
        if counts == self._saved_counts:
            return
        started = time.monotonic()
        ranks = self._job.record.context.world.host_group
        is_due = broadcast_object(started >= self._next_save, ranks)  # by rank 0's clock
        if not is_due:
            return
        self._job.safe_point(force=True)
        self._saved_counts = counts
        now = time.monotonic()
        self._next_save = now + max(_MIN_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * (now - started))
        self._on_saved()

    def run(self, *, until_drift: bool) -> None:
        """Measure until a signal or an error, or with ``until_drift`` until the images drift."""
        inspection, stream, job = self._inspection, self._stream, self._job
        job.publish(self._take_changed_files)
        with job.loop(), closing(stream.batches()) as batches:
            self._save_if_due()
            for batch in batches:
                reports = inspection.add(batch)
                for report in reports:
                    if report.drifted:
                        job.say(_alarm_text(report))
                if batch.total:
                    metrics = partial(inspection.metrics, with_drift=bool(reports))
                    is_logged = bool(reports) or stream.has_caught_up
                    job.step({}, metrics, images=len(batch.names), log=is_logged)
                else:
                    job.safe_point()
                if until_drift and reports and inspection.drift and inspection.drift.has_drifted():
                    return
                self._save_if_due()
