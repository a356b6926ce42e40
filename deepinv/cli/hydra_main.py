"""Compose and check each job's config. PyTorch loads only once there is a job to run."""

import os
import re
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from deepinv.cli.arguments import (
    command,
    folder_override,
    has_folder_for_each_job,
    sweep_file_in,
    tidied,
    typed_folder,
    typed_keys,
)
from deepinv.cli.choices import checked, register_choices
from deepinv.cli.experiments import with_stored_experiments
from deepinv.cli.run_names import launch_name, sweep_name
from deepinv.cli.shutdown import end, exit_with_any_rank
from deepinv.errors import UserError
from deepinv.options import conf_folder
from deepinv.runs.config import Config
from deepinv.runs.signals import Stopped, signals

if TYPE_CHECKING:
    from deepinv.distributed.launch import World


def _placed(config: Config, launch: str, argv: list[str]) -> tuple[Config, str]:
    """The config with its folder, and the command that resumes it, or the whole of its sweep."""
    folder, group, job = config.output_dir, config.wandb.group, HydraConfig.get()
    words, own = argv[1:], Path("outputs", launch)
    group = group or os.environ.get("WANDB_RUN_GROUP") or None
    if job.mode != RunMode.MULTIRUN:
        folder = folder or own
        again = [folder_override(folder)]
    elif folder is None:
        folder, group = Path(f"{own}_{job.job.num}"), group or launch
        again = [folder_override(own, "_${hydra:job.num}"), f"wandb.group='{group}'"]
    else:
        group, again = group or sweep_name(typed_folder(words) or str(folder)), []
        folder = folder if has_folder_for_each_job(words) else folder / str(job.job.num)
    if job.mode == RunMode.MULTIRUN:
        os.environ.pop("WANDB_RUN_ID", None)  # each job is a run of its own
    wandb = config.wandb.model_copy(update={"group": group} if group else {})
    return config.model_copy(update={"output_dir": folder, "wandb": wandb}), command(argv, again)


def _one_line(error: Exception) -> str:
    """Hydra's message, without its search path or its advice to add a mistyped key."""
    if isinstance(error, UnicodeError):
        return f"a config file is not UTF-8 text ({error}). Save it as UTF-8"
    text = str(error).partition("Config search path")[0]
    text = re.sub(r"\s*To append to your config use \+(.*)", r" There is no such key: \1", text)
    if isinstance(error.__cause__, OmegaConfBaseException) and "no such key" not in text:
        text += f": {error.__cause__}"
    return " ".join(text.split())


def _checked(settings: DictConfig, typed: list[str]) -> Config:
    try:
        return checked(OmegaConf.to_container(settings, resolve=True, throw_on_missing=True), typed)
    except OmegaConfBaseException as error:
        raise UserError(_one_line(error)) from error


class _Launch:
    """The jobs of one command. ``stack`` holds the ranks together, once they are joined.

    Closing ``upload`` sends the latest job's results to wandb, if they have yet to be sent.
    """

    def __init__(self, stack: ExitStack, upload: ExitStack) -> None:
        self._argv = [sys.argv[0], *tidied(sys.argv[1:])]
        self._scratch = stack.enter_context(tempfile.TemporaryDirectory())
        self._stack, self._statuses, self._has_begun = stack, [0], False
        self.world: World | None = None
        self._upload, self._may_have_upload = upload, False

    def _join(self) -> "World":
        if self.world is None:
            with signals.exiting():
                from deepinv.distributed.collectives import broadcast_object
                from deepinv.distributed.launch import join

                self.world = world = self._stack.enter_context(join())
            self._stack.enter_context(exit_with_any_rank(world))
            if not world.is_main:
                self._stack.enter_context(redirect_stdout(StringIO()))
            self._name = broadcast_object(launch_name(), world.host_group)
        return self.world

    def _wait_for_upload(self) -> None:
        """Keep all ranks here until rank 0 has concluded the latest job."""
        if self.world is None or not self._may_have_upload:
            return
        self._may_have_upload = False
        try:
            with self.world.sync_errors():
                self._upload.close()
        except UserError as error:
            self._statuses.append(end(error, self.world))

    def _job(self, settings: DictConfig) -> None:
        self._has_begun = True
        self._wait_for_upload()  # wandb has one run at a time
        try:
            Path(self._scratch, "multirun.yaml").unlink(missing_ok=True)
            typed = typed_keys(self._argv[1:])
            config, world = _checked(settings, typed), self._join()
            with signals.exiting():
                from deepinv.runs.run import run_command
            config, resume = _placed(config, self._name, self._argv)
            self._statuses.append(run_command(config, world, typed, resume, self._upload))
            self._may_have_upload = True
        except Exception as error:  # kept from Hydra, which would add lines of its own
            if signals.has_interrupted:  # a library turned the stop into an error of its own
                raise Stopped(signals.received) from error
            self._statuses.append(end(error, self.world))

    def run(self) -> int:
        """The highest status of the jobs. A sweep goes on after one that fails on all ranks."""
        if "RANK" in os.environ:
            self._join()  # so that the ranks answer with one voice

        @hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")
        def job(settings: Any) -> None:
            self._job(settings)

        register_choices()
        words = with_stored_experiments(self._argv[1:])
        sys.argv = [self._argv[0], sweep_file_in(self._scratch), *words]
        try:
            job()
        except (HydraException, OmegaConfBaseException, ValueError, YAMLError) as error:
            if self._has_begun and not isinstance(error, HydraException):
                raise  # a job's own
            raise UserError(_one_line(error)) from error
        if any(self._statuses):  # torchrun kills all ranks once one exits with such a status
            self._wait_for_upload()
        return max(self._statuses)


def launch() -> int:
    """Run the command in ``sys.argv``, and return its exit status."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or every rank prints Hydra's errors by itself
    try:
        with ExitStack() as upload, ExitStack() as ranks:  # the other ranks leave before the upload
            jobs = _Launch(ranks, upload)
            try:
                return jobs.run()
            except (UserError, Stopped) as error:
                return end(error, jobs.world)
    except (UserError, Stopped) as error:  # in the upload
        return end(error, None)
