"""The command line: compose the config, check it, join the ranks and run the task."""

import os
import re
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from deepinv.arguments import (
    command,
    folder_override,
    has_folder_for_each_job,
    tidied,
    typed_folder,
)
from deepinv.config import Config, config_folder, parse
from deepinv.distributed.collectives import spread_object
from deepinv.distributed.launch import World, join
from deepinv.ending import end, ending_with_any_rank
from deepinv.errors import JobError
from deepinv.run.folder import is_finished
from deepinv.run.naming import launch_name, sweep_name
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.memory import keeping_memory
from deepinv.runtime.precision import Precision, fastest_format
from deepinv.runtime.signals import Stopped, signals
from deepinv.tasks import distill, inspect, invert, ntk, pretrain, quantize

TASKS = {
    "distill": distill.run,
    "inspect": inspect.run,
    "invert": invert.run,
    "ntk": ntk.run,
    "pretrain": pretrain.run,
    "quantize": quantize.run,
}


def _placed(config: Config, launch: str) -> tuple[Config, str]:
    """With its folder, and the command that resumes it, or the whole of its sweep."""
    folder, group, job = config.output_dir, config.wandb.group, HydraConfig.get()
    words, own = sys.argv[1:], Path("outputs", launch)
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
    wandb = config.wandb.model_copy(update={"group": group})
    return config.model_copy(update={"output_dir": folder, "wandb": wandb}), command(
        sys.argv, again
    )


def _run(settings: DictConfig, world: World, launch: str) -> None:
    try:
        config = parse(OmegaConf.to_container(settings, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise JobError(_one_line(error)) from error
    config, resume = _placed(config, launch)
    assert config.output_dir is not None
    with world.together():
        finished = world.is_main and is_finished(config)
    if spread_object(finished, world.host_group):
        print(f"Already finished: {config.output_dir.resolve()}")
        print("Nothing was read or changed. For new weights or images, choose another output_dir.")
        return
    automatic = (
        fastest_format(world.device) if config.task.name in ("invert", "quantize") else "fp32"
    )
    precision = Precision(
        automatic if config.precision == "auto" else config.precision, world.device
    )
    with keeping_memory():
        TASKS[config.task.name](config, Context(world, precision, Draws(config.seed), resume))
    world.wait()


def _launch(world: World) -> int:
    """The highest status of the jobs. A sweep goes on after one that fails on all ranks."""
    launch, statuses = spread_object(launch_name(), world.host_group), [0]

    @hydra.main(config_path=str(config_folder()), config_name="config", version_base="1.3")
    def job(settings: Any) -> None:
        try:
            _run(settings, world, launch)
        except Exception as error:  # kept from Hydra, which would add lines of its own
            statuses.append(end(error, world))

    try:
        job()
    except (HydraException, OmegaConfBaseException) as error:
        raise JobError(_one_line(error)) from error
    return max(statuses)


def _one_line(error: Exception) -> str:
    """Hydra's message, without its search path or its advice to add a mistyped key."""
    text = str(error).partition("Config search path")[0]
    text = re.sub(r"\s*To append to your config use \+(.*)", r" There is no such key: \1", text)
    if isinstance(error.__cause__, OmegaConfBaseException) and "no such key" not in text:
        text += f": {error.__cause__}"
    return " ".join(text.split())


def main() -> None:
    sys.argv = [sys.argv[0], *tidied(sys.argv[1:])]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or every rank prints Hydra's errors by itself
    with ExitStack() as stack:
        world = None
        try:
            world = stack.enter_context(join())
            stack.enter_context(ending_with_any_rank(world))
            stack.enter_context(signals.handled())
            if not world.is_main:
                stack.enter_context(redirect_stdout(StringIO()))
            status = _launch(world)
        except (JobError, Stopped) as error:
            status = end(error, world)
    if status:
        sys.exit(status)
