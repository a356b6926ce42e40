"""The loop of an inspection that stays up, and keeps its run folder and its metrics current."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from functools import partial

from deepinv.distributed.collectives import broadcast_object
from deepinv.files import Writer
from deepinv.images.inbox_stream import InboxStream
from deepinv.jobs.inspection import Inspection
from deepinv.jobs.job import Job
from deepinv.statistics.drift import DriftReport

_SHORTEST_UNSAVED = 1.0  # seconds
_WORK_PER_SAVE = 10  # the least time between two saves, in units of the time of the first
_NAMED = 3  # layers and images in the line about an alarm


def _alarm_text(report: DriftReport) -> str:
    when = datetime.fromtimestamp(report.time).astimezone().isoformat(timespec="seconds")
    return (
        f"alarm at {when}: score {report.score:.2f}, threshold {report.threshold:.2f}. Most moved: "
        f"{', '.join(report.layers[:_NAMED])}. Most unusual: {str(report.ids[:_NAMED])[1:-1]}"
    )


class Follower:
    """Measures what arrives. ``show`` is called after each save, and updates ``/metrics``.

    So those show only what is on the disk, and no counter falls back after a kill. Prometheus
    would take that for a reset, and count every earlier alarm again.
    """

    def __init__(
        self, inspection: Inspection, stream: InboxStream, job: Job, show: Callable[[], None]
    ) -> None:
        self._inspection, self._stream, self._job, self._show = inspection, stream, job, show
        self._saved: tuple[int, int] | None = None  # the images and unreadable files at that time
        self._next_save = 0.0
        self._versions: dict[str, object] = {}

    def _is_new(self, file: str, version: object) -> bool:
        """Whether this ``version`` of a file has yet to be written."""
        is_new = self._versions.get(file) != version
        self._versions[file] = version
        return is_new

    def _changed_files(self) -> dict[str, Writer]:
        inspection, stream = self._inspection, self._stream
        files: dict[str, Writer] = {}
        if self._is_new("monitor", 1):
            files |= inspection.monitor_file()
        if self._is_new("moments", stream.images):
            files |= inspection.moments_file()
        if inspection.drift and self._is_new("alarms", inspection.drift.alarms):
            files |= inspection.alarms_file()
        if self._is_new("unreadable", list(stream.unreadable.causes)):
            files |= inspection.unreadable_file()
        return files

    def _save_if_due(self) -> None:
        counts = self._stream.images, len(self._stream.unreadable)
        if counts == self._saved:
            return
        started = time.monotonic()
        if broadcast_object(started >= self._next_save, self._job.record.context.world.host_group):
            self._job.safe_point(force=True)
            now, self._saved = time.monotonic(), counts
            self._next_save = now + max(_SHORTEST_UNSAVED, _WORK_PER_SAVE * (now - started))
            self._show()

    def run(self, *, until_drift: bool) -> None:
        """It returns only ``until_drift``. Otherwise a signal or an error ends it."""
        inspection, stream, job = self._inspection, self._stream, self._job
        job.publish(self._changed_files)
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
