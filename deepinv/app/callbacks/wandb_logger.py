"""The job's one wandb run. It never prompts, and its failures never end the job."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL.Image import Image

from deepinv.app.config import Config
from deepinv.app.run_folder import RunFolder
from deepinv.callbacks.base import Callback, Job, Row
from deepinv.data.gallery import Gallery
from deepinv.errors import warn
from deepinv.reporting.report import Report

_ARTIFACTS = {
    "model": ("student.safetensors", "student.pt2", "model.safetensors", "model.onnx"),
    "images": ("images", "calibration.txt", "calibration.npy"),
}


def _control_scores(summary: Mapping[str, Any]) -> dict[str, float]:
    """The job's accuracy and those of its controls, for one chart."""
    sets = {"synthetic": summary, **summary["controls"]} if "controls" in summary else {}
    scores = {k: one.get("accuracy", one.get("verifier_accuracy")) for k, one in sets.items()}
    return {f"controls/{name}": score for name, score in scores.items() if score is not None}


class WandbLogger(Callback):
    """Sends the logged rows and pictures to wandb, from rank 0. Call ``finish`` to close it."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._failed = False
        self.location: str | None = None

    def on_start(self, job: Job) -> None:
        self._steps = job.steps
        if job.context.world.is_main:
            self._open()

    def _open(self) -> None:
        options, folder, run_id = self._config.wandb, self._folder.path, self._folder.wandb_id
        config = self._config.model_dump(mode="json", by_alias=True)
        mode: Any = os.environ.get("WANDB_MODE", "auto") if options.mode == "auto" else options.mode
        if mode == "disabled":
            return
        with self._guarded():
            import wandb  # takes a second, which only rank 0 should pay

            settings = wandb.Settings(silent=True, console="off")
            start: dict[str, Any] = options.model_dump(exclude={"mode", "artifacts"})
            start |= {"dir": folder, "config": config, "settings": settings, "id": run_id}
            if mode != "offline":
                try:
                    if wandb.login(prompt=False, verify=False):
                        self._run = wandb.init(mode="online", resume="allow", **start)
                    elif mode == "online":
                        _warn("you are not logged in (run `wandb login`), so the run is offline")
                except wandb.Error as error:
                    _warn(f"cannot go online, so the run is offline: {error}")
            self._run = self._run or wandb.init(mode="offline", **start)
            segments = shlex.join(map(str, sorted(folder.glob(f"wandb/offline-run-*-{run_id}"))))
            offline = f"offline; upload with `wandb sync {segments}`"
            self.location = offline if self._run.offline else self._run.url

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                _warn(f"{error}. This does not stop the job, and metrics.jsonl holds every figure")
            self._failed = True

    def on_metrics(self, row: Row, gallery: Gallery | None) -> None:
        if self._run is not None:
            values, step = {k: v for k, v in row.items() if k != "step"}, int(row["step"])
            pictures = {"images": gallery.grid()} if gallery else {}
            self._log(step, values, pictures, commit=step < self._steps)

    def _log(self, step: int, values: Row, images: Mapping[str, Image], commit: bool) -> None:
        """Without ``commit``, a later call may add to the same step."""
        if not self._failed:
            with self._guarded():
                import wandb

                pictures = {name: wandb.Image(image) for name, image in images.items()}
                self._run.log({**values, **pictures}, step=step, commit=commit)

    def finish(self, report: Report | None) -> None:
        """Close the run; without a report, as failed."""
        if self._run is None:
            return
        if report is not None:
            self._log(self._steps, _control_scores(report.summary), report.charts, commit=True)
            with self._guarded():
                self._run.summary.update(report.summary)
                if self._config.wandb.artifacts:
                    _log_artifacts(self._run, self._folder.path)
        run, self._run = self._run, None
        with self._guarded():
            run.finish(exit_code=int(report is None))
        if self._failed:
            with self._guarded():
                import wandb

                wandb.teardown()  # or it tries again at exit, with a traceback


def _log_artifacts(run: Any, folder: Path) -> None:
    import wandb

    for kind, names in _ARTIFACTS.items():
        if paths := [folder / name for name in names if (folder / name).exists()]:
            artifact = wandb.Artifact(f"{kind}-{run.id}", kind)
            for path in paths:
                (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), path.name)
            run.log_artifact(artifact)


def _warn(message: str) -> None:
    warn(f"wandb: {message}")
