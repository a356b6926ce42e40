"""The job's one wandb run. It never prompts, and its failures never end the job."""

import json
import logging
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL.Image import Image

from deepinv.errors import warn
from deepinv.images.gallery import Gallery, shared
from deepinv.jobs.observer import Observer
from deepinv.jobs.record import JobRecord, Row, Steps
from deepinv.privacy import shareable_settings
from deepinv.reporting.report import Report
from deepinv.runs.config import Config
from deepinv.runs.run_folder import RunFolder
from deepinv.runs.signals import signals

_REOPENINGS = 2
_FINISH_PATIENCE = 300  # seconds, for a server that has stopped answering
_PAUSE_AFTER_TIMEOUT = 600  # seconds without asking wandb, since each timeout holds the job for 30
_SETTINGS: dict[str, Any] = {
    "silent": True,
    "console": "off",
    # The metadata has the command's arguments, its paths, and the names of the host and the user.
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "program": "deepinv",
    "program_relpath": "deepinv",
    # Its links, such as wandb/debug.log, would replace those of the user's own runs.
    "symlink": False,
    "use_dot_wandb": False,
}
_ARTIFACTS = {
    "model": (
        "student.safetensors",
        "student.pt2",
        "student.onnx",
        "model.safetensors",
        "model.onnx",
        "model.tflite",
    ),
    "images": ("images", "calibration.txt", "calibration.npy"),
}


def _control_scores(summary: Mapping[str, Any]) -> dict[str, float]:
    """The job's accuracy and those of its controls, for one chart."""
    sets = {"synthetic": summary, **summary["controls"]} if "controls" in summary else {}
    scores = {k: one.get("accuracy", one.get("verifier_accuracy")) for k, one in sets.items()}
    return {f"controls/{name}": score for name, score in scores.items() if score is not None}


class WandbLogger(Observer):
    """Sends the logged rows and pictures to wandb, from rank 0. Call ``finish`` to close it.

    wandb takes each step once, in order. Whenever the run is opened, it gets the rows of
    ``metrics.jsonl`` that it lacks.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._next = 0  # the first step that wandb lacks
        self._segments: list[str] = []  # the folder of each offline start
        self._position_file = folder.path / "checkpoint" / "wandb.deepinv.json"  # holds both
        self._is_used = self._is_lost = self._has_warned = False
        self._reopenings = _REOPENINGS
        self._confirms_from = time.monotonic()
        self.location: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether ``finish`` has a run to close, which can take as long as its upload."""
        return self._run is not None or self._is_lost

    def on_start(self, job: JobRecord) -> None:
        mode: str = self._config.wandb.mode
        self._job, self._mode = job, os.environ.get("WANDB_MODE", mode) if mode == "auto" else mode
        if job.context.world.is_main and self._mode != "disabled":
            self._is_used, self._logging_raises = True, logging.raiseExceptions
            logging.raiseExceptions = False  # on a full disk, wandb's debug log prints tracebacks
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            with self._guarded():
                self._open()

    def _open(self) -> None:
        import wandb  # takes a second, which only rank 0 should pay

        options, usual = self._config.wandb, wandb.setup().settings
        if self._mode == "auto" and usual.mode == "disabled":  # as after `wandb disabled`
            return
        settings = wandb.Settings(**_SETTINGS, host=os.environ.get("WANDB_HOST", ""))
        if not (options.artifacts or "WANDB_FINISH_TIMEOUT" in os.environ):
            settings.finish_timeout = _FINISH_PATIENCE
        # wandb fills in what is None from WANDB_ENTITY, WANDB_NAME and WANDB_RUN_GROUP.
        start: dict[str, Any] = options.model_dump(include={"entity", "name", "group"})
        start["project"] = options.project or usual.project or "deepinv"
        start |= {"dir": self._folder.path, "id": self._folder.wandb_id, "resume": "allow"}
        start["config"] = shareable_settings(self._folder.settings)
        start["settings"] = settings
        if self._mode != "offline":
            try:
                if wandb.login(prompt=False, verify=False):
                    self._run = wandb.init(mode="online", **start)
                elif self._mode == "online":
                    _warn("you are not logged in (run `wandb login`), so the run is offline")
            except wandb.Error as error:
                _warn(f"cannot go online, so the run is offline: {error}")
        if self._run is None:
            self._run, self._mode = wandb.init(mode="offline", **start), "offline"
        # Offline segments that the file does not list, as those of version 0.3, may hold secrets
        # and real images. They stay out of the upload, and their rows are sent again.
        with suppress(OSError, ValueError):
            self._next, self._segments = json.loads(self._position_file.read_bytes())
        if self._run.offline:
            self._segments.append(Path(self._run.dir).parent.name)
            paths = (self._folder.path / "wandb" / name for name in dict.fromkeys(self._segments))
            self.location = f"offline; upload with `wandb sync {shlex.join(map(str, paths))}`"
        else:
            # A resumed run's own step is 0 until it logs.
            self.location, self._next = self._run.url, self._run.summary.get("_step", -1) + 1
        self._send_missing(self._job.last_step)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """After any failure the run takes no more rows. A lost service is worth starting again."""
        try:
            yield
        except Exception as error:
            self._is_lost = _is_lost_service(error) and self._reopenings > 0
            if not (self._is_lost or self._has_warned):
                _warn(f"{error}. This does not stop the job, and metrics.jsonl holds every figure")
                self._has_warned = True
            self._abandon()

    def _abandon(self) -> None:
        """Stop wandb's service, or wandb tries to at exit, with a traceback."""
        self._run = None
        with suppress(Exception, SystemExit):  # it exits with the status of a service that failed
            import wandb

            wandb.run = None  # while there is one, a login does nothing
            wandb.teardown(exit_code=1)

    def _reopen(self) -> None:
        self._is_lost, self._reopenings = False, self._reopenings - 1
        with self._guarded():
            self._open()

    def _send(self, step: int, row: Row, images: Mapping[str, Image]) -> None:
        import wandb

        values: dict[str, Any] = {name: value for name, value in row.items() if name != "step"}
        values |= {name: wandb.Image(image) for name, image in images.items()}
        self._run.log(values, step=step, commit=True)
        self._next = step + 1
        if self._has_all_rows():
            self._write_position()

    def _has_all_rows(self) -> bool:
        """Whether wandb confirms that. If it is too busy to answer, the rows wait in its queue."""
        if time.monotonic() < self._confirms_from:
            return False
        try:
            return self._run.step >= self._next
        except TimeoutError:
            self._confirms_from = time.monotonic() + _PAUSE_AFTER_TIMEOUT
            return False

    def _write_position(self) -> None:
        self._position_file.write_text(json.dumps([self._next, self._segments]), encoding="utf-8")

    def _send_missing(self, end: float) -> None:
        """The rows before step ``end``. Of their pictures only the latest is still known."""
        rows = [row for row in self._folder.metrics_from(self._next) if row["step"] < end]
        for row in rows:
            gallery = self._job.gallery if row is rows[-1] else None
            self._send(int(row["step"]), row, self._pictures(gallery))

    def on_step(self, steps: Steps, row: Row | None, gallery: Gallery | None) -> None:
        """The last step's row waits for ``finish``, which adds the report's charts to it."""
        if row is None:
            return
        if self._run is not None and self._next <= row["step"] < self._job.last_step:
            with self._guarded():
                self._send(int(row["step"]), row, self._pictures(gallery))
        if self._is_lost and not signals.received:  # a stopped job saves first
            self._reopen()

    def finish(self, report: Report | None) -> None:
        """Close the run; without a report, as failed."""
        while self.is_open:
            if self._is_lost:
                self._reopen()
            else:
                with self._guarded():
                    self._close(report)
        if self._is_used:
            logging.raiseExceptions = self._logging_raises

    def _close(self, report: Report | None) -> None:
        if report is None:
            self._send_missing(self._job.last_step + 1)
        else:
            steps = report.summary["steps"]
            # An earlier start that stopped after its last step has used that step up.
            row = next(self._folder.metrics_from(steps), {}) | _control_scores(report.summary)
            pictures = self._pictures(self._job.gallery) | report.charts
            self._send(max(steps, self._next), row, pictures)
            self._run.summary.update(report.summary)
        with TemporaryDirectory() as links:
            if report is not None and self._config.wandb.artifacts:
                _log_artifacts(self._run, self._folder.path, Path(links))
            self._run.finish(exit_code=int(report is None))
        self._run = None
        self._write_position()

    def _pictures(self, gallery: Gallery | None) -> dict[str, Image]:
        gallery = shared(gallery, self._config.share_real_images)
        return {"images": gallery.grid()} if gallery else {}


def _is_lost_service(error: Exception) -> bool:
    """Whether wandb's own process has died, as it does when Slurm signals all of a job's."""
    names = "MailboxClosedError", "HandleAbandonedError"
    return isinstance(error, ConnectionError) or type(error).__name__ in names


def _log_artifacts(run: Any, folder: Path, links: Path) -> None:
    """wandb uploads each file's path, so it reads them through ``links``, which names nobody.

    An offline run is synced after those links are gone, and so gets a copy.
    """
    import wandb

    policy: Any = "mutable" if run.offline else "immutable"
    for kind, names in _ARTIFACTS.items():
        if paths := [folder / name for name in names if (folder / name).exists()]:
            artifact = wandb.Artifact(f"{kind}-{run.id}", kind)
            for path in paths:
                add = artifact.add_dir if path.is_dir() else artifact.add_file
                (link := links / path.name).symlink_to(path.absolute(), path.is_dir())
                add(str(link), path.name, policy=policy, skip_cache=True)
            run.log_artifact(artifact)


def _warn(message: str) -> None:
    warn(f"wandb: {message}")
