"""Merge the ranks' figures, and hand them to the folder, wandb and the terminal on rank 0."""

import math
import platform
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from deepinv.config import Config
from deepinv.distributed.collectives import gather_objects
from deepinv.errors import JobError
from deepinv.run.folder import RunFolder
from deepinv.run.pictures import Gallery
from deepinv.run.progress import Progress
from deepinv.run.report import write_report
from deepinv.run.tracker import Tracker
from deepinv.runtime.context import Context
from deepinv.version import __version__


class Reporter:
    """Every rank makes the same calls. Steps count from 1."""

    def __init__(self, config: Config, context: Context, steps: int, batch_size: float) -> None:
        self._config, self._context = config, context
        self._steps, self._batch_size = steps, batch_size
        self._gallery: Gallery | None = None
        self._gaps: dict[str, float] = {}
        self._is_main = context.world.is_main
        self._summary: dict[str, Any] | None = None
        self._closing = ExitStack()

    def __enter__(self) -> "Reporter":
        config, context = self._config, self._context
        resolved = config.model_dump(mode="json", by_alias=True)
        with context.world.together():
            if self._is_main:
                self._folder = RunFolder.create(config.output_dir, resolved)
        if self._is_main:
            where = f"{context.group.size} rank(s), {context.world.device.type}"
            print(
                f"{config.task.name} on {where}, {context.precision.name}: {self.path}", flush=True
            )
            self._tracker = Tracker(config.wandb, self.path, resolved)
            self._closing.callback(lambda: self._tracker.finish(self._summary))
            self._progress = Progress(config.task.name, self._steps)
            self._closing.callback(self._progress.close)
        self._started = time.perf_counter()
        self._last = 0, self._started
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closing.close()

    @property
    def path(self) -> Path:
        """The run folder, on rank 0."""
        return self._folder.path

    def control_path(self, name: str) -> Path:
        """The folder for a control's model, on rank 0."""
        (path := self.path / "controls" / name).mkdir(parents=True, exist_ok=True)
        return path

    def say(self, text: str) -> None:
        """Tell of work that has no steps."""
        if self._is_main:
            self._progress.say(text)

    def evaluates(self, step: int) -> bool:
        return step % self._config.eval.every == 0 or step == self._steps

    def advance(self, step: int) -> bool:
        """Count a finished step, and say whether it is one to log."""
        if self._is_main:
            self._progress.advance()
        return step == 1 or step % self._config.log_every == 0 or self.evaluates(step)

    def log(
        self, step: int, values: Mapping[str, Tensor | float], gallery: Gallery | None = None
    ) -> None:
        """Record, for each name, the mean over the ranks that report it."""
        ranks = gather_objects({k: float(v) for k, v in values.items()}, self._context.group)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        reports = {name: [rank[name] for rank in ranks if name in rank] for name in names}
        broken = [name for name, seen in reports.items() if not all(map(math.isfinite, seen))]
        if broken:
            terms = [name for name in broken if name.startswith("loss/")] or broken
            raise JobError(
                f"{', '.join(terms)} not finite at step {step}. Lower the learning rates, or use "
                "a wider precision"
            )
        if not self._is_main:
            return
        row = {
            name: seen[0] if len(set(seen)) == 1 else fmean(seen) for name, seen in reports.items()
        }
        (before, then), now = self._last, time.perf_counter()
        row["throughput/steps_per_second"] = rate = (step - before) / (now - then)
        row["throughput/images_per_second"] = rate * self._batch_size
        self._last = step, now
        self._folder.append_metrics({"step": step, **row})
        self._progress.show({"step": step, **row})
        self._gaps = {name[4:]: gap for name, gap in row.items() if name.startswith("gap/")}
        pictures = {}
        if gallery:
            self._gallery, pictures["images"] = gallery, gallery.grid()
            pictures["images"].save(self.path / "grid.png")
        self._tracker.log(step, row, pictures, commit=step < self._steps)

    def finish(
        self,
        results: Mapping[str, Any],
        lines: Mapping[str, str],
        gaps: Mapping[str, Mapping[str, float]] | None = None,
        more_charts: Mapping[str, Image] | None = None,
    ) -> None:
        """Write the report and ``results``, and close with ``lines`` and where everything is.

        ``gaps`` holds the gap per layer of each set of images; by default, the last one logged.
        """
        if not self._is_main:
            return
        config, context = self._config, self._context
        seconds = time.perf_counter() - self._started
        self._summary = {
            "task": config.task.name,
            **results,
            "targets": "running" if config.statistics.targets is None else "measured",
            "steps": self._steps,
            "seconds": round(seconds, 1),
            "seed": config.seed,
            "world_size": context.group.size,
            "device": context.world.device.type,
            "precision": context.precision.name,
            "versions": {
                "deepinv": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        }
        if config.statistics.targets is not None:
            lines = {**lines, "targets": "measured on images, so this run is not data-free"}
        gaps = gaps or ({"synthetic": self._gaps} if self._gaps else {})
        charts = write_report(
            self._folder, self._summary, lines, self._gallery, gaps, more_charts or {}
        )
        self._tracker.log(self._steps, {}, charts, commit=True)
        self._folder.write_summary(self._summary)
        self._closing.close()
        files = ", ".join(sorted(path.name for path in self.path.iterdir() if path.is_file()))
        places = {"results": self.path, "files": files, "wandb": self._tracker.location or "off"}
        print(f"\nFinished {self._steps} steps in {seconds:.0f} s.")
        for name, text in {**lines, **places}.items():
            print(f"  {name:<11}{text}", flush=True)
