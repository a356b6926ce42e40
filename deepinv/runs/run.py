"""A job on the command line: ``deepinv.run``, watched by its run folder, checkpoints and wandb."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, collecting_warnings, settings_named, warn
from deepinv.execution.state import DictState
from deepinv.files import replacing
from deepinv.images.gallery import Gallery
from deepinv.images.loading import check_channels
from deepinv.jobs import pipeline
from deepinv.jobs.keywords import keyword_of
from deepinv.jobs.networks import keys_of
from deepinv.jobs.observer import Observer
from deepinv.jobs.plan import Planner
from deepinv.jobs.progress_bar import ProgressBar
from deepinv.jobs.record import JobRecord, Row, Steps
from deepinv.jobs.result import Result
from deepinv.jobs.settings import Settings
from deepinv.runs.checkpoint_manager import CheckpointManager
from deepinv.runs.config import Config
from deepinv.runs.image_writer import ImageWriter
from deepinv.runs.input_check import InputCheck
from deepinv.runs.resuming import resumed_plan, with_saved_networks
from deepinv.runs.run_folder import RunFolder
from deepinv.runs.wandb_logger import WandbLogger
from deepinv.trees import leaves

_MOST_ROWS = 2000  # of earlier starts, for the report's curves


class _AlreadyFinished(Exception):
    """Ends a job whose folder holds its results."""


class _FolderKeeper(Observer):
    """Resumes from the run folder, claims it, and keeps its settings, metrics and grid current.

    ``typed`` are the keys in the command, and ``command`` is the line that resumes the job.
    """

    def __init__(
        self, config: Config, world: World, typed: Collection[str], command: str, stack: ExitStack
    ) -> None:
        self._world, self._typed, self._command, self._stack = world, typed, command, stack
        self.folder = RunFolder(config.output_dir or Path())
        self._saved = self.from_main(self.folder.saved_job)
        self.config = with_saved_networks(config, self._saved) if self._saved else config
        self.inputs, self._written = InputCheck(self.folder.path), DictState(rows=0)
        self.checkpoints = CheckpointManager(
            self.folder.path / "checkpoint", config.checkpoint_every
        )

    def from_main(self, read: Callable[[], Any]) -> Any:
        """What ``read`` gives on rank 0, which alone touches the folder."""
        with self._world.sync_errors():
            value = read() if self._world.is_main else None
        return broadcast_object(value, self._world.host_group)

    def on_plan(self, plan: Settings, planner: Planner) -> Settings:
        if self._saved is None:
            return plan
        return resumed_plan(plan, self.config, self._typed, self._saved, planner)

    def _check_finished(self, job: JobRecord) -> None:
        """Raise ``_AlreadyFinished``, unless the result is to be scored on something else."""
        record = self.from_main(self.inputs.read_record)
        for name, part in self.inputs.saved.items():
            part.load_state_dict(record.get(name, {}))
        self.inputs.compare(job)
        if not record:
            warn("the folder has no checkpoint, so nothing tells whether an input has changed")
        elif not self.inputs.is_scored_as(record):
            if self._saved.is_same_version and self.from_main(self.checkpoints.exists):
                print("eval.data, eval.holdout or eval.metric has changed, so it is scored again.")
                return
            if "judge" in job.plan.task.stages:  # this version could write another model
                warn(
                    "eval.data, eval.holdout or eval.metric has changed since the result was "
                    "scored. Delete summary.json to write and score it again"
                )
        raise _AlreadyFinished

    def on_start(self, job: JobRecord) -> None:
        folder, context = self.folder, job.context
        if job.image_set is not None:  # they become files
            check_channels(job.networks["model"].input_size)
        if self._saved is not None and self._saved.is_finished:
            self._check_finished(job)
        settings = job.plan.given("json") | self.config.split("json")[1]
        self.from_main(lambda: self._stack.enter_context(folder.claimed(settings, self._saved)))
        self.checkpoints.open(job)
        for name, part in self.inputs.saved.items():
            self.checkpoints.on_state(name, part)
        self.inputs.compare(job)
        self.checkpoints.on_state("reporter", job)  # the job's position
        self.checkpoints.on_state("metrics", self._written)
        with context.world.sync_errors():
            if context.world.is_main:
                rows = folder.reopen_after(job.done)
                if (lost := self._written["rows"] - rows) > 0:
                    warn(f"metrics.jsonl has lost {lost:,} row(s), which the curves will lack")
                self._written["rows"], job.rows = rows, folder.read_metrics(_MOST_ROWS)
        where = f"{context.group.size} rank(s), {context.world.device.type}"
        print(f"{job.plan.task.name} on {where}, {context.precision.name}: {folder.path}")
        print(f"To resume: {self._command}", flush=True)
        if "DEEPINV_SECRET_" in self._command:
            print("First set each DEEPINV_SECRET_ variable in it to the secret that you typed.")
        if job.resumed:
            length = "" if job.steps is None else f" of {job.steps}"
            print(f"Resuming after step {job.done}{length}.", flush=True)

    def on_step(self, steps: Steps, row: Row | None, gallery: Gallery | None) -> None:
        if row is not None and self._world.is_main:
            self.folder.append_metrics(row)
            self._written["rows"] += 1
            if gallery:
                # On Windows, a viewer that shows the last grid can keep it from being replaced.
                with suppress(UserError), replacing(self.folder.path / "grid.png") as draft:
                    gallery.grid().save(draft, "PNG")


def named_as_typed(config: Config) -> AbstractContextManager[Any]:
    """A block whose messages name each Python keyword by its key on the command line."""
    keys = {key[:2] for key, _ in leaves(config.model_dump(warnings=False))}
    names = {keyword_of(key): ".".join(key) for key in keys if key[0] != "model"}
    names |= {"ratio": "student.ratio"} if config.student.source == "pruned" else {}
    return settings_named(names)


def _save_files(result: Result, keeper: _FolderKeeper, images: ImageWriter) -> None:
    result.save_files(keeper.folder.path)
    keeper.inputs.write_record(result.files, images.total_checksum())


def _conclude(result: Result, path: Path, wandb: WandbLogger) -> None:
    """The summary comes last, so a job that is killed during its upload is not yet finished."""
    summary = result.summary
    assert result.report is not None
    wandb.finish(result.report)
    result.save_summary(path)
    files = ", ".join(sorted(file.name for file in path.iterdir() if file.is_file()))
    steps = f" {summary['steps']} steps" if summary["steps"] > 1 else ""
    print(f"\nFinished{steps} in {summary['seconds']:.0f} s.")
    places = {"results": path, "files": files, "wandb": wandb.location or "off"}
    print(result.report.text(places), flush=True)


def run_command(
    config: Config, world: World, typed: Collection[str], command: str, upload: ExitStack
) -> int:
    """Run one job on the joined ranks, and return its exit status.

    If wandb has a run open, rank 0 concludes the job only when ``upload`` is closed. That needs no
    other rank, so they can leave first.
    """
    with ExitStack() as stack:
        for context in (named_as_typed(config), keys_of("model"), collecting_warnings()):
            stack.enter_context(context)
        keeper = _FolderKeeper(config, world, typed, command, stack.enter_context(ExitStack()))
        images = ImageWriter(keeper.folder.path, keeper.checkpoints)
        wandb = WandbLogger(config, keeper.folder)
        stack.callback(wandb.finish, None)
        observers = [keeper, keeper.checkpoints, images, wandb, ProgressBar(sys.stdout)]
        try:
            job, _ = keeper.config.split()
            result = pipeline.run(**job, observers=observers, progress=False, keep_images=False)
        except _AlreadyFinished:
            print(f"Already finished: {keeper.folder.path}")
            return keeper.from_main(lambda: config.task.exit_status(keeper.folder.read_summary()))
        if config.dry_run:
            return 0
        keeper.from_main(lambda: _save_files(result, keeper, images))
        status = keeper.from_main(lambda: config.task.exit_status(result.summary))
        conclude = partial(_conclude, result, keeper.folder.path, wandb)
        if not keeper.from_main(lambda: wandb.is_open):
            keeper.from_main(conclude)
        elif world.is_main:
            torch.cuda.empty_cache()
            upload.enter_context(stack.pop_all())
            upload.callback(conclude)
        return status
