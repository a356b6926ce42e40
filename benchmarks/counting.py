"""Run a job in this process, and tell what each of its steps and other parts cost the host."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from deepinv.compression.distillation.distiller import Distiller
from deepinv.distributed.launch import World
from deepinv.jobs.job import Job
from deepinv.options import validated
from deepinv.runs.checkpoint_manager import CheckpointManager
from deepinv.runs.config import Config
from deepinv.runs.run import run_command
from deepinv.synthesis.engine import Synthesis
from deepinv.synthesis.pixels import DrawnSource
from deepinv.trees import Tree

Gauge = Callable[[], np.ndarray]  # running totals, such as seconds or operator calls

# The parts of a job. A wave is the groups that the ranks make side by side.
WAVE_START = "a wave's start and first step"
SYNTHESIS_STEP = "a step of synthesis"
WAVE_END = "a wave's last step and end"
STUDENT_STEP = "a student's step"
CHECKPOINT = "a checkpoint"
REST = "all the rest"


def thread_seconds() -> np.ndarray:
    return np.array([time.thread_time()])


class Operators(TorchDispatchMode):
    """Counts operator calls, views among them, and collectives."""

    calls = collectives = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        self.collectives += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


@dataclass
class _Part:
    """A part that is under way. ``cost`` leaves out the parts inside it."""

    name: str
    cost: Any = 0


@dataclass
class Meter:
    """Charges what ``gauge`` counts to the part that runs. ``laps`` has each turn of each part."""

    gauge: Gauge
    laps: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._open, self._reading = [_Part(REST)], self.gauge()

    def _charge(self) -> _Part:
        part, before = self._open[-1], self._reading
        self._reading = self.gauge()
        part.cost = part.cost + self._reading - before
        return part

    def _end_lap(self, name: str) -> None:
        part = self._charge()
        self.laps[name].append(part.cost)
        part.cost = 0

    @contextmanager
    def part(self, name: str, remainder: str = REST) -> Iterator[None]:
        """What follows its last step is charged to ``remainder``."""
        self._charge()
        self._open.append(_Part(name))
        yield
        self._end_lap(remainder)
        self._open.pop()

    def end_step(self, *, ends_wave: bool) -> None:
        part = self._open[-1]
        if part.name == STUDENT_STEP:
            self._end_lap(STUDENT_STEP)
        elif part.name in (WAVE_START, SYNTHESIS_STEP):
            self._end_lap(WAVE_END if ends_wave else part.name)
            part.name = WAVE_START if ends_wave else SYNTHESIS_STEP


@contextmanager
def _watched_by(meter: Meter) -> Iterator[None]:
    run, fit, save, step = Synthesis.run, Distiller.fit, CheckpointManager._save, Job.step

    def metered_run(self: Synthesis, *args: Any) -> None:
        is_drawn = isinstance(self.optimizer.source, DrawnSource)  # few steps, which all run
        with meter.part(REST if is_drawn else WAVE_START):
            run(self, *args)

    def metered_fit(*args: Any, **kwargs: Any) -> Any:
        with meter.part(STUDENT_STEP):
            return fit(*args, **kwargs)

    def metered_save(self: CheckpointManager) -> bool:
        with meter.part(CHECKPOINT, remainder=CHECKPOINT):
            return save(self)

    def metered_step(*args: Any, log: bool = False, **kwargs: Any) -> None:
        step(*args, log=log, **kwargs)
        meter.end_step(ends_wave=log)

    with (
        mock.patch.object(Synthesis, "run", metered_run),
        mock.patch.object(Distiller, "fit", metered_fit),
        mock.patch.object(CheckpointManager, "_save", metered_save),
        mock.patch.object(Job, "step", metered_step),
    ):
        yield


def metered_job(settings: Tree, world: World, gauge: Gauge) -> dict[str, list[np.ndarray]]:
    """The laps of a job that writes its run folder, as the command line does."""
    meter = Meter(gauge)
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr), ExitStack() as upload:
        config = validated(Config, settings | {"output_dir": folder, "wandb": {"mode": "disabled"}})
        with _watched_by(meter), meter.part(REST):
            run_command(config, world, (), "", upload)
    return dict(meter.laps)
