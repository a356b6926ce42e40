"""Keep a run folder up to date while its job runs: the settings, the metrics and the grid."""

from contextlib import ExitStack, suppress

from deepinv.callbacks.base import Callback, Job, Row
from deepinv.errors import UserError, warn
from deepinv.execution.state import DictState
from deepinv.files import replacing
from deepinv.images.gallery import Gallery
from deepinv.runs.config import Config
from deepinv.runs.run_folder import RunFolder

_MOST_ROWS = 2000


class FolderLogger(Callback):
    """Claims ``folder`` for as long as ``stack`` is open, and writes to it from rank 0.

    ``command`` is the one that resumes the job.
    """

    def __init__(self, config: Config, folder: RunFolder, command: str, stack: ExitStack) -> None:
        self._config, self._folder, self._command, self._stack = config, folder, command, stack
        self._written = DictState(rows=0)

    def on_setup(self, job: Job) -> None:
        self._is_main = job.context.world.is_main
        with job.context.world.sync_errors():
            if self._is_main:
                job.settings = self._stack.enter_context(self._folder.claimed(self._config))

    def on_start(self, job: Job) -> None:
        context = job.context
        job.callbacks.on_state("metrics", self._written)
        with context.world.sync_errors():
            if self._is_main:
                rows = self._folder.drop_metrics_after(job.done)
                if (lost := self._written["rows"] - rows) > 0:
                    warn(f"metrics.jsonl has lost {lost:,} row(s), which the curves will lack")
                self._written["rows"] = rows
                job.rows = self._folder.read_metrics(_MOST_ROWS)
        if self._is_main:
            where = f"{context.group.size} rank(s), {context.world.device.type}"
            print(f"{job.name} on {where}, {context.precision.name}: {self._folder.path}")
            print(f"To resume: {self._command}", flush=True)
            if "DEEPINV_SECRET_" in self._command:
                print("First set each DEEPINV_SECRET_ variable in it to the secret that you typed.")
            if job.resumed:
                print(f"Resuming after step {job.done} of {job.steps}.", flush=True)

    def on_metrics(self, row: Row, gallery: Gallery | None) -> None:
        if self._is_main:
            self._folder.append_metrics(row)
            self._written["rows"] += 1
            if gallery:
                # On Windows, a viewer that shows the last grid can keep it from being replaced.
                with suppress(UserError), replacing(self._folder.path / "grid.png") as draft:
                    gallery.grid().save(draft, "PNG")

    def on_save(self) -> None:
        if self._is_main:
            self._folder.flush_metrics()
