"""The command line: compose the config, check it, join the ranks and run the task."""

import os
import re
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from deepinv.config import config_folder, parse
from deepinv.distributed.launch import World, is_first_on_machine, join
from deepinv.errors import JobError
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.memory import keeping_memory
from deepinv.runtime.precision import Precision, fastest_format
from deepinv.tasks import distill, inspect, invert, ntk, pretrain, quantize

TASKS = {
    "distill": distill.run,
    "inspect": inspect.run,
    "invert": invert.run,
    "ntk": ntk.run,
    "pretrain": pretrain.run,
    "quantize": quantize.run,
}


def _run(settings: DictConfig, world: World) -> None:
    try:
        config = parse(OmegaConf.to_container(settings, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise JobError(_one_line(error)) from error
    automatic = (
        fastest_format(world.device) if config.task.name in ("invert", "quantize") else "fp32"
    )
    name = automatic if config.precision == "auto" else config.precision
    precision = Precision(name, world.device)
    with keeping_memory():
        TASKS[config.task.name](config, Context(world, precision, Draws(config.seed)))


def _launch(world: World) -> None:
    failures: list[JobError] = []

    @hydra.main(config_path=str(config_folder()), config_name="config", version_base="1.3")
    def job(settings: DictConfig) -> None:
        try:
            _run(settings, world)
        except JobError as error:  # kept from Hydra, which would add lines of its own
            failures.append(error)

    try:
        job()
    except (HydraException, OmegaConfBaseException) as error:
        raise JobError(_one_line(error)) from error
    if failures:
        raise failures[0]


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
    # Ranks leave the group only after the message is out: torchrun kills all once one exits.
    with ExitStack() as stack:
        world = None
        try:
            world = stack.enter_context(join())
            if not world.is_main:
                stack.enter_context(redirect_stdout(StringIO()))
            _launch(world)
        except JobError as error:
            if is_first_on_machine():
                print(f"error: {error}", file=sys.stderr, flush=True)
            if world is not None:
                world.wait()
            sys.exit(2)
