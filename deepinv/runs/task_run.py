"""One task's run: the callbacks that the command line adds, and its last lines."""

import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from deepinv.callbacks.base import Callback, Job, Networks
from deepinv.callbacks.progress_bar import ProgressBar
from deepinv.errors import warn
from deepinv.execution.context import Context
from deepinv.jobs.session import standard_callbacks
from deepinv.options import JobOptions
from deepinv.reporting.output import JobOutput
from deepinv.runs.checkpoint_manager import CheckpointManager
from deepinv.runs.config import Config, with_eval_data
from deepinv.runs.finished_check import FinishedCheck, write_record
from deepinv.runs.folder_logger import FolderLogger
from deepinv.runs.input_check import InputCheck
from deepinv.runs.run_folder import RunFolder
from deepinv.runs.unused_settings import unused_settings
from deepinv.runs.wandb_logger import WandbLogger

Inputs = dict[str, list[Tensor]]


class Command(NamedTuple):
    """The line that resumes a job, its ``typed`` settings, and those with its experiment's."""

    resume: str
    typed: dict[str, str]
    given: dict[str, str]


class _Warnings(Callback):
    """Gives its warnings when the work starts, so that a refused job prints only its error."""

    def __init__(self, messages: list[str]) -> None:
        self._messages = messages

    def on_start(self, job: Job) -> None:
        for message in self._messages:
            warn(message)


class TaskRun:
    """Hands a task its callbacks and saves its output. ``stack`` holds what must be closed.

    If the folder ``is_finished``, the job only checks it, and ends with ``AlreadyFinished``.
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        command: Command,
        stack: ExitStack,
        *,
        is_finished: bool,
    ) -> None:
        assert config.output_dir is not None
        self._config, self._context, self.path = config, context, config.output_dir.resolve()
        folder, self._is_finished = RunFolder(self.path), is_finished
        self._warnings = _Warnings(unused_settings(config, command.given))
        self._folder_logger = FolderLogger(
            config, folder, command.resume, stack.enter_context(ExitStack())
        )
        self._wandb = WandbLogger(config, folder)
        stack.callback(self._wandb.finish, None)

    def _callbacks(self, inputs: Inputs) -> list[Callback]:
        self._inputs = InputCheck(with_eval_data(self._config), inputs)
        if self._is_finished:
            return [FinishedCheck(self.path, self._inputs), self._inputs]
        world, every = self._context.world, self._config.checkpoint_every
        checkpoints = CheckpointManager(self.path / "checkpoint", world, every)
        watchers = self._warnings, self._wandb, ProgressBar(sys.stdout)
        return [self._folder_logger, checkpoints, self._inputs, *watchers]

    def keywords(self, inputs: Inputs | None = None) -> dict[str, Any]:
        """The config as the keywords of ``quantize``, ``prune`` or ``distill``."""
        config = with_eval_data(self._config)
        keywords = config.task.model_dump(exclude={"name"})
        keywords |= {key: getattr(config, key) for key in JobOptions.model_fields}
        keywords["precision"] = self._context.precision.name
        return keywords | {"progress": False, "callbacks": self._callbacks(inputs or {})}

    def job(
        self, steps: int, batch_size: float, inputs: Inputs, networks: Networks | None = None
    ) -> Job:
        """For a task that has a loop of its own."""
        name, context = self._config.task.name, self._context
        callbacks = standard_callbacks(self._config, False, self._callbacks({}))
        return Job(name, steps, batch_size, context, callbacks, inputs, networks=networks or {})

    def finish(self, output: JobOutput) -> None:
        """Save ``output``, close wandb, and say where everything is."""
        with self._context.world.sync_errors():
            if self._context.world.is_main:
                output.save_files(self.path)
                write_record(self.path, self._inputs, [*output.writers, "images"])
                self._wandb.finish(output.report)
                output.save_summary(self.path)
        if self._context.world.is_main:
            summary = output.report.summary
            files = ", ".join(sorted(path.name for path in self.path.iterdir() if path.is_file()))
            places = {"results": self.path, "files": files, "wandb": self._wandb.location or "off"}
            print(f"\nFinished {summary['steps']} steps in {summary['seconds']:.0f} s.")
            print(output.report.text(places), flush=True)
