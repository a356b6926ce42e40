"""Run one checked config on the joined ranks."""

from contextlib import ExitStack

from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import collecting_warnings, settings_named
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.jobs.arguments import refuse_round_settings
from deepinv.options import InversionOptions, Recipe
from deepinv.runs.config import Config, with_eval_data
from deepinv.runs.finished_check import AlreadyFinished
from deepinv.runs.model_builders import keys_of
from deepinv.runs.run_folder import is_finished, read_summary, resumed_config
from deepinv.runs.task_run import Command, TaskRun
from deepinv.runs.tasks import calibrate, distill, inspect, invert, ntk, pretrain, quantize

TASKS = {
    "calibrate": calibrate.run,
    "distill": distill.run,
    "inspect": inspect.run,
    "invert": invert.run,
    "ntk": ntk.run,
    "pretrain": pretrain.run,
    "quantize": quantize.run,
}


def _config_keys(config: Config) -> dict[str, str]:
    """The key for each argument that the library's messages may name."""
    settings = config.model_dump()
    keys = {key: f"task.{key}" for key in settings["task"]} | {"ratio": "student.ratio"}
    keys["output"] = "model.output"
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


def run_job(config: Config, world: World, command: Command) -> int:
    """Return the job's exit status."""
    is_inversion = isinstance(config.task, InversionOptions)
    if is_inversion and isinstance(config.synthesis, Recipe):
        with settings_named(_config_keys(config)):
            refuse_round_settings(config.synthesis)
    finished = False
    with world.sync_errors():
        if world.is_main:
            config = resumed_config(config, command.typed)
            finished = is_finished(config)
    config, finished = broadcast_object((config, finished), world.host_group)
    assert config.output_dir is not None
    allow_half = getattr(config.task, "autocast", is_inversion)
    precision = Precision.resolve(config.precision, world.device, allow_half=allow_half)
    context = Context(world, precision, RngKey(config.seed))
    with (
        ExitStack() as stack,
        settings_named(_config_keys(config)),
        keys_of("model"),
        collecting_warnings(),
        retain_freed_memory(world.device),
    ):
        run = TaskRun(config, context, command, stack, is_finished=finished)
        try:
            run.finish(TASKS[config.task.name](with_eval_data(config), context, run))
        except AlreadyFinished:
            print(f"Already finished: {run.path}")
    return _status(config, world)
