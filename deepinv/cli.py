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

from deepinv.config import Config, config_folder, parse
from deepinv.distributed.collectives import spread_object
from deepinv.distributed.launch import World, join
from deepinv.ending import end, ending_with_any_rank
from deepinv.errors import JobError
from deepinv.run.folder import is_finished
from deepinv.run.naming import launch_name, resume_command, sweep_name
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


def _placed(config: Config, launch: str) -> Config:
    """With its folder. The jobs of a sweep each get their own, and share a wandb group."""
    folder, group, job = config.output_dir, config.wandb.group, HydraConfig.get()
    if job.mode == RunMode.MULTIRUN:
        typed = [word.partition("=")[2] for word in sys.argv if re.match(r"\+*output_dir=", word)]
        group = group or (launch if folder is None else sweep_name([str(folder), *typed][-1]))
        launch += f"_{job.job.num}"
        if folder is not None and not any(re.search(r"\$\{|^[^'\"].*,", one) for one in typed):
            folder /= str(job.job.num)
    wandb = config.wandb.model_copy(update={"group": group})
    return config.model_copy(
        update={"output_dir": folder or Path("outputs", launch), "wandb": wandb}
    )


def _run(settings: DictConfig, world: World, launch: str) -> None:
    try:
        config = parse(OmegaConf.to_container(settings, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise JobError(_one_line(error)) from error
    config = _placed(config, launch)
    assert config.output_dir is not None
    with world.together():
        finished = world.is_main and is_finished(config)
    if spread_object(finished, world.host_group):
        print(f"Already finished, so nothing was changed: {config.output_dir.resolve()}")
        return
    automatic = (
        fastest_format(world.device) if config.task.name in ("invert", "quantize") else "fp32"
    )
    precision = Precision(
        automatic if config.precision == "auto" else config.precision, world.device
    )
    command = resume_command(HydraConfig.get().overrides.task, config.output_dir)
    with keeping_memory():
        TASKS[config.task.name](config, Context(world, precision, Draws(config.seed), command))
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
    sys.argv = [word for word in sys.argv if not re.fullmatch(r"--local[-_]rank=\d+", word)]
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
