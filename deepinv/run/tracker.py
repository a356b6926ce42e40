"""The job's one wandb run. It never prompts, and its failures never end the job."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL.Image import Image

from deepinv.config import Wandb
from deepinv.errors import warn

_ARTIFACTS = {
    "model": ("student.safetensors", "student.pt2", "model.safetensors", "model.onnx"),
    "images": ("images",),
}


class Tracker:
    def __init__(self, options: Wandb, folder: Path, config: dict[str, Any], run_id: str) -> None:
        self._run: Any = None
        self._failed = False
        self._artifacts_from = folder if options.artifacts else None
        self.location: str | None = None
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

    def log(
        self, step: int, values: Mapping[str, float], images: Mapping[str, Image], commit: bool
    ) -> None:
        """Without ``commit``, a later call may add to the same step."""
        if self._run is not None and not self._failed:
            with self._guarded():
                import wandb

                pictures = {name: wandb.Image(image) for name, image in images.items()}
                self._run.log({**values, **pictures}, step=step, commit=commit)

    def finish(self, summary: Mapping[str, Any] | None) -> None:
        """Close the run; without a summary, as failed."""
        run, self._run = self._run, None
        if run is None:
            return
        with self._guarded():
            run.summary.update(dict(summary or {}))
            if summary is not None and self._artifacts_from is not None:
                _log_artifacts(run, self._artifacts_from)
        with self._guarded():
            run.finish(exit_code=int(summary is None))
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
