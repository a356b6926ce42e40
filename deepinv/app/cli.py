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

from deepinv.api.arguments import refuse_round_settings
from deepinv.app.arguments import (
    command,
    folder_override,
    has_folder_for_each_job,
    tidied,
    typed_folder,
    typed_keys,
)
from deepinv.app.config import Config, parse, with_eval_data
from deepinv.app.model_builders import keys_of
from deepinv.app.run_folder import is_finished, read_summary, resumed_config
from deepinv.app.run_names import launch_name, sweep_name
from deepinv.app.shutdown import end, exit_with_any_rank
from deepinv.app.signals import Stopped, signals
from deepinv.app.task_run import TaskRun
from deepinv.app.tasks import calibrate, distill, inspect, invert, ntk, pretrain, quantize
from deepinv.core.allocator import retain_freed_memory
from deepinv.core.context import Context
from deepinv.core.precision import Precision
from deepinv.core.rng import RngKey
from deepinv.defaults import conf_folder
from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World, join
from deepinv.errors import UserError, collecting_warnings, settings_named
from deepinv.options import InversionOptions, Recipe

TASKS = {
    "calibrate": calibrate.run,
    "distill": distill.run,
    "inspect": inspect.run,
    "invert": invert.run,
    "ntk": ntk.run,
    "pretrain": pretrain.run,
    "quantize": quantize.run,
}


def _placed(config: Config, launch: str) -> tuple[Config, str]:
    """The config with its folder, and the command that resumes it, or the whole of its sweep."""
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


def _config_keys(config: Config) -> dict[str, str]:
    """The key for each argument that the library's messages may name."""
    settings = config.model_dump()
    keys = {key: f"task.{key}" for key in settings["task"]} | {"ratio": "student.ratio"}
    for section in ("synthesis", "statistics", "jvp", "eval"):
        keys |= {f"{section}_{key}": f"{section}.{key}" for key in settings[section]}
    return keys


def _status(config: Config, world: World) -> int:
    """That of a finished job: 3 if it is not known to meet ``task.min_fidelity``, else 0."""
    assert config.output_dir is not None
    needed, status = getattr(config.task, "min_fidelity", None), 0
    with world.sync_errors():
        if world.is_main and needed is not None:
            summary = read_summary(config.output_dir)
            known = [
                summary[key] for key in ("real_fidelity", "fidelity") if summary[key] is not None
            ]
            status = 0 if known and known[0] >= needed else 3
    return broadcast_object(status, world.host_group)


def _run(settings: DictConfig, world: World, launch: str) -> int:
    """Run one job, and return its exit status."""
    try:
        config = parse(OmegaConf.to_container(settings, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(_one_line(error)) from error
    is_inversion = isinstance(config.task, InversionOptions)
    if is_inversion and isinstance(config.synthesis, Recipe):
        with settings_named(_config_keys(config)):
            refuse_round_settings(config.synthesis)
    config, resume = _placed(config, launch)
    finished = False
    with world.sync_errors():
        if world.is_main:
            config = resumed_config(config, typed_keys(HydraConfig.get().overrides.task))
            finished = is_finished(config)
    config, finished = broadcast_object((config, finished), world.host_group)
    assert config.output_dir is not None
    if finished:
        print(f"Already finished: {config.output_dir.resolve()}")
        print("Nothing was read or changed. For new weights or images, choose another output_dir.")
        return _status(config, world)
    precision = Precision.resolve(config.precision, world.device, allow_half=is_inversion)
    context = Context(world, precision, RngKey(config.seed))
    with (
        ExitStack() as stack,
        settings_named(_config_keys(config)),
        keys_of("model"),
        collecting_warnings(),
        retain_freed_memory(),
    ):
        run = TaskRun(config, context, resume, stack)
        run.finish(TASKS[config.task.name](with_eval_data(config), context, run))
    return _status(config, world)


def _launch(world: World) -> int:
    """The highest status of the jobs. A sweep goes on after one that fails on all ranks."""
    launch, statuses = broadcast_object(launch_name(), world.host_group), [0]

    @hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")
    def job(settings: Any) -> None:
        try:
            statuses.append(_run(settings, world, launch))
        except Exception as error:  # kept from Hydra, which would add lines of its own
            statuses.append(end(error, world))

    try:
        job()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_one_line(error)) from error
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
            stack.enter_context(exit_with_any_rank(world))
            stack.enter_context(signals.handled())
            if not world.is_main:
                stack.enter_context(redirect_stdout(StringIO()))
            status = _launch(world)
        except (UserError, Stopped) as error:
            status = end(error, world)
    if status:
        sys.exit(status)
