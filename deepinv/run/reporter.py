"""Merge the ranks' figures, and hand them to the folder, wandb and the terminal on rank 0."""

import math
import platform
import sys
import time
from collections.abc import Iterable, Mapping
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
from deepinv.errors import blaming, warn
from deepinv.run.files import replacing
from deepinv.run.folder import RunFolder
from deepinv.run.keeper import Keeper
from deepinv.run.losses import not_finite
from deepinv.run.pictures import Gallery
from deepinv.run.progress import Progress
from deepinv.run.report import write_report
from deepinv.run.tracker import Tracker
from deepinv.runtime.context import Context
from deepinv.runtime.state import State
from deepinv.version import __version__


def _control_figures(results: Mapping[str, Any]) -> dict[str, float]:
    """The job's accuracy and those of its controls, for one chart in wandb."""
    sets = {"synthetic": results, **results.get("controls", {})}
    scores = {k: one.get("accuracy", one.get("verifier_accuracy")) for k, one in sets.items()}
    is_compared = "controls" in results
    return {
        f"controls/{k}": score for k, score in scores.items() if is_compared and score is not None
    }


class Reporter:
    """Every rank makes the same calls. Steps count from 1.

    ``inputs`` holds, by setting, the tensors that must be the same when the job resumes.
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        steps: int,
        batch_size: float,
        inputs: Mapping[str, Iterable[Tensor]],
    ) -> None:
        assert config.output_dir is not None
        self._config, self._context, self._inputs = config, context, inputs
        self._steps, self._batch_size = steps, batch_size
        self._folder = RunFolder(config.output_dir.resolve())
        self._is_main = context.world.is_main
        self.done, self._earlier_seconds = 0, 0.0
        self._gaps: dict[str, float] = {}
        self.gallery: Gallery | None = None

    def __enter__(self) -> "Reporter":
        config, world = self._config, self._context.world
        with ExitStack() as stack:
            with world.together():
                wandb_id = (
                    stack.enter_context(self._folder.claimed(config)) if world.is_main else ""
                )
            self.keeper = Keeper(self.path / "checkpoint", world, config.checkpoint_every)
            for setting, tensors in self._inputs.items():
                self.keeper.depend_on(setting, tensors)
            self.keeper.track("reporter", self)
            with world.together():
                if self._is_main:
                    self._folder.drop_metrics_after(self.done)
            if self._is_main:
                self._greet()
                resolved = config.model_dump(mode="json", by_alias=True)
                self._tracker = Tracker(config.wandb, self.path, resolved, wandb_id)
                stack.callback(self._tracker.finish, None)
                self._progress = Progress(config.task.name, self._steps, self.done)
                stack.callback(self._progress.close)
            self._closing = stack.pop_all()
        self._last = self.done, time.perf_counter()
        self._started = self._last[1] - self._earlier_seconds
        return self

    def _greet(self) -> None:
        context = self._context
        where = f"{context.group.size} rank(s), {context.world.device.type}"
        print(f"{self._config.task.name} on {where}, {context.precision.name}: {self.path}")
        if context.command is not None:
            print(f"To resume: {context.command}")
        if self._earlier_seconds:
            print(f"Resuming after step {self.done} of {self._steps}.")
        sys.stdout.flush()

    def state_dict(self) -> State:
        if not self._is_main:
            return {}
        self._folder.flush_metrics()
        return {
            "done": self.done,
            "seconds": time.perf_counter() - self._started,
            "precision": self._context.precision.name,
            "gaps": self._gaps,
            "gallery": self.gallery.state_dict() if self.gallery else None,
        }

    def load_state_dict(self, state: State) -> None:
        self.done, self._earlier_seconds = state["done"], state["seconds"]
        self._gaps = state["gaps"]
        if (now := self._context.precision.name) != state["precision"]:
            warn(f"precision=auto was {state['precision']} so far, and is {now} on this hardware")
        self.gallery = state["gallery"] and Gallery.from_state(state["gallery"])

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
        self.done = step
        if self._is_main:
            self._progress.advance()
        return step == 1 or step % self._config.log_every == 0 or self.evaluates(step)

    def log(
        self, step: int, values: Mapping[str, Tensor | float], gallery: Gallery | None = None
    ) -> None:
        """Record, for each name, the mean over the ranks that report it."""
        self.keeper.losses.check()
        own = {name: float(value) for name, value in values.items()}
        ranks = gather_objects(own, self._context.world.host_group)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        reports = {name: [rank[name] for rank in ranks if name in rank] for name in names}
        broken = [name for name, seen in reports.items() if not all(map(math.isfinite, seen))]
        if broken:
            raise not_finite([name for name in broken if name.startswith("loss/")] or broken, step)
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
            self.gallery, pictures["images"] = gallery, gallery.grid()
            with replacing(self.path / "grid.png") as draft:
                pictures["images"].save(draft, "PNG")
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
        summary = {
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
        with blaming(f"cannot write {self.path / 'report.html'}"):
            charts = write_report(
                self._folder, summary, lines, self.gallery, gaps, more_charts or {}
            )
        self._tracker.log(self._steps, _control_figures(results), charts, commit=True)
        self._tracker.finish(summary)
        self._folder.write_summary(summary)
        self._closing.close()
        files = ", ".join(sorted(path.name for path in self.path.iterdir() if path.is_file()))
        places = {"results": self.path, "files": files, "wandb": self._tracker.location or "off"}
        print(f"\nFinished {self._steps} steps in {seconds:.0f} s.")
        for name, text in {**lines, **places}.items():
            print(f"  {name:<11}{text}", flush=True)
