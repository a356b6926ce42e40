"""What an inspection has measured so far, and the figures and files that it gives."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from deepinv.errors import setting
from deepinv.evaluation.drift import FolderDrift
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.files import Writer
from deepinv.images.streams import Batch, ImageStream
from deepinv.images.unreadable import UnreadableFiles
from deepinv.jobs.job import Job
from deepinv.jobs.stage import StageResult
from deepinv.statistics import monitor_file, targets
from deepinv.statistics.batches import Meter, Tally
from deepinv.statistics.drift import DriftReport
from deepinv.statistics.origin import Preprocessing

ALARMS = "alarms.jsonl"
UNREADABLE = "unreadable.jsonl"
_WIDEST_GAPS_NAMED = 3  # in the report


def _lines_writer(lines: Sequence[str]) -> Writer:
    text = "".join(f"{line}\n" for line in lines)

    def write(path: Path) -> None:
        path.write_text(text, encoding="utf-8")

    return write


@dataclass
class Inspection:
    """The parts that measure a ``stream``. Every rank must make the same calls.

    Attributes:
        meter: Knows where the layers are measured, and records for the tally of the ``classes``.
        skipped_references: The unreadable files among the reference's images.
    """

    stream: ImageStream
    evaluator: ImageEvaluator
    meter: Meter
    preprocessing: Preprocessing
    drift: FolderDrift | None
    classes: Tally | None
    skipped_references: UnreadableFiles

    @property
    def gaps(self) -> dict[str, float]:
        return self.evaluator.moments.gaps

    def track(self, job: Job) -> None:
        job.track("stream", self.stream)
        job.track("assessment", self.evaluator)
        if self.drift is not None:
            job.track("drift", self.drift)
        if self.classes is not None:
            job.track("classes", self.classes)

    def add(self, batch: Batch) -> list[DriftReport]:
        """Measure ``batch``, and report on the windows that it completes."""
        reports: list[DriftReport] = []
        if not batch.total:
            return reports
        with ExitStack() as stack:
            if self.drift is not None:
                reports = stack.enter_context(self.drift.watch(batch.names))
            if self.classes is not None:
                stack.enter_context(self.meter)
            self.evaluator.add(batch.images, batch.labels)
        if self.classes is not None and batch.names:
            self.classes.add(batch.labels.tolist())
        return reports

    def metrics(self, *, with_drift: bool) -> dict[str, float]:
        values: dict[str, float] = {}
        if self.gaps:
            values["loss"] = values["loss/statistics"] = sum(self.gaps.values())
        values |= {f"gap/{name}": gap for name, gap in self.gaps.items()}
        values["data/images"] = self.stream.images
        values["data/unreadable"] = len(self.stream.unreadable)
        if with_drift and self.drift is not None:
            values |= self.drift.latest
        return values

    def moments_file(self) -> dict[str, Writer]:
        """The file of the moments so far. With ``classes``, every rank must call this."""
        if not self.stream.images:
            return {}
        classes = self.classes.total().classes if self.classes else None
        moments = targets.Statistics(self.evaluator.moments.moments, classes)
        return {targets.FILE: self.meter.described(moments, self.preprocessing).write}

    def monitor_file(self) -> dict[str, Writer]:
        return {monitor_file.FILE: self.drift.monitor.write} if self.drift else {}

    def alarms_file(self) -> dict[str, Writer]:
        return {ALARMS: _lines_writer(self.drift.alarm_lines)} if self.drift else {}

    def unreadable_file(self) -> dict[str, Writer]:
        return {UNREADABLE: _lines_writer(self._unreadable_lines())}

    def _unreadable_lines(self) -> list[str]:
        return [*self.skipped_references.lines(), *self.stream.unreadable.lines()]

    def result(self, source: str, noise_gaps: Mapping[str, float], *, draw: bool) -> StageResult:
        """The summary and the files. ``source`` names the data, and ``draw`` asks for charts."""
        layers = len(self.evaluator.moments.moments)
        skipped = len(self._unreadable_lines())
        lines = {"images": f"{self.stream.images:,} in {source}"}
        files = self.moments_file() | self.monitor_file() | self.alarms_file()
        if skipped:
            lines["unreadable"] = f"{skipped:,} file(s) were skipped, which {UNREADABLE} names"
            files |= self.unreadable_file()
        lines["moments"] = f"of {layers} layers, for {setting('statistics_targets')}"
        summary = {"images": self.stream.images, "unreadable": skipped}
        result = StageResult(
            summary=summary, lines=lines, files=files, metrics=self.metrics(with_drift=True)
        )
        if self.drift is not None:
            result = _drift_result(self.drift, draw=draw).followed_by(result)
        return result.followed_by(_gap_result(self.gaps, dict(noise_gaps)))


def _drift_result(drift: FolderDrift, *, draw: bool) -> StageResult:
    summary, pictures = drift.summary(), {}
    if draw:
        from deepinv.reporting import charts  # Matplotlib takes half a second to load

        pictures["drift"] = charts.by_window(list(drift.scores), drift.monitor.threshold)
    line = f"{summary['verdict']}: {summary['verdict_reason']}"
    return StageResult(summary=summary, lines={"verdict": line}, charts=pictures)


def _gap_result(gaps: dict[str, float], noise_gaps: dict[str, float]) -> StageResult:
    if not gaps:  # the measured layers have no running statistics to compare with
        unmeasured: dict[str, Any] = {"gap": None, "gaps": {}}
        return StageResult(summary=unmeasured | {"controls": {"noise": unmeasured}})
    gap, noise_gap = fmean(gaps.values()), fmean(noise_gaps.values())
    first = next(iter(gaps))
    widest = sorted(gaps, key=lambda name: gaps[name], reverse=True)[:_WIDEST_GAPS_NAMED]
    controls = {"noise": {"gap": noise_gap, "gaps": noise_gaps}}
    return StageResult(
        summary={"gap": gap, "gaps": gaps, "controls": controls},
        lines={
            "gap": f"{gap:.3f} on average (control: noise {noise_gap:.3f})",
            "first": f"{first} {gaps[first]:.3f}",
            "widest": ", ".join(f"{name} {gaps[name]:.3f}" for name in widest),
        },
        gaps={"images": gaps, "noise": noise_gaps},
    )
