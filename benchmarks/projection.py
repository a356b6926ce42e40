"""Project the time of ResNet-50's jobs on 1, 8 and 64 GPUs, on a machine that has none.

    OMP_NUM_THREADS=1 python benchmarks/projection.py [--only invert distill prune quantize]

Each job is planned for the real network. One GPU's share of it then runs for a few steps on a
ResNet-50 that is 4 channels wide, with tiny images: on the CPU to time the host, and on the tests'
pretend GPU to count operator calls, collectives and waits. The result is a projection.
"""

import argparse
import math
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import counting
import numpy as np
import resnet50
import torch
import torch.distributed as dist
from counting import CHECKPOINT, REST, STUDENT_STEP, SYNTHESIS_STEP, WAVE_END, WAVE_START
from torch import nn

from deepinv.distributed.group import ALWAYS_COMMUNICATE
from deepinv.distributed.launch import World, join
from deepinv.evaluation.cost import count_macs
from deepinv.execution import rng
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.imports import resolve
from deepinv.jobs.networks import Networks
from deepinv.jobs.plan import Planner, outline
from deepinv.jobs.probes import Probes
from deepinv.jobs.settings import Settings
from deepinv.options import validated
from deepinv.runs.image_writer import THREADS
from deepinv.synthesis.builder import schedule_of
from deepinv.synthesis.guidance import Guidance
from deepinv.trees import Tree, merged

JOBS: dict[str, Tree] = {
    "invert": {"task": {"name": "invert", "images": 140_000}},
    "distill": {"task": {"name": "distill"}, "student": resnet50.settings()},
    "prune": {"task": {"name": "prune"}},
    "quantize": {"task": {"name": "quantize"}},
}

FLOPS = 100e12  # a second, on each GPU
FLOPS_IN_FLOAT32 = 25e12
START_SECONDS = 15.0
FILE_SECONDS = 0.018  # 13 ms measured for compressing an image, and 5 assumed for the disk
# By the number of GPUs: seconds for one collective, and bytes a second for each GPU.
LINKS = {1: (0.0, math.inf), 8: (20e-6, 150e9), 64: (100e-6, 25e9)}
ASSUMPTIONS = f"""\
- Each GPU has 80 GB and sustains {FLOPS / 1e12:.0f} TFLOP/s in convolutions and matrix products, \
with all other kernels included. Finished images are measured at {FLOPS_IN_FLOAT32 / 1e12:.0f}.
- Each rank's host is as fast as one core of this machine on the tiny job, and has {THREADS} more \
cores for PNG files, which take {1000 * FILE_SECONDS:.0f} ms each.
- A step takes the longer of the host's and the GPU's time, or their sum if it waits for the GPU.
- A collective takes {1e6 * LINKS[8][0]:.0f} µs on 8 GPUs and {1e6 * LINKS[64][0]:.0f} on 64. \
Gradients go round a ring at {LINKS[8][1] / 1e9:.0f} and {LINKS[64][1] / 1e9:.0f} GB/s. \
Neither overlaps with other work. Each step counts one more \
than it has, for the question whether to stop, which real ranks ask twice a second.
- CUDA, NCCL and wandb take {START_SECONDS:.0f} s to start and end. Checkpoints take 1% of the \
time, beside the first and the last.
- Outside their steps, distill, prune and quantize are timed only on the narrow network. The real \
one's fits and exports take longer, so these three are lower bounds."""

_SIDE = 224
_TINY_SIDE = 8
_GALLERY = 100  # images, which fill the grid and the report
_WARM_UP = 4  # steps of a student, which build its optimiser and try the jvp
_CPU = torch.device("cpu")

Laps = dict[str, list[np.ndarray]]


class Cost(NamedTuple):
    """What one turn of a job's part asks of the host."""

    seconds: float = 0.0
    calls: float = 0.0
    collectives: float = 0.0
    waits: float = 0.0

    def beside(self, gpu_seconds: float, gpus: int) -> float:
        """Its duration, if the GPU has ``gpu_seconds`` of work in it."""
        busy = self.seconds + gpu_seconds if self.waits >= 1 else max(self.seconds, gpu_seconds)
        return busy + self.collectives * LINKS[gpus][0]


def plans_of(request: Tree) -> dict[int, Settings]:
    """Those of the real ResNet-50, by the number of GPUs."""
    given = validated(Settings, request | {"model": resnet50.settings(), "precision": "fp32"})
    context = Context(World.of(None, False, _CPU), Precision("fp32", _CPU), rng.RngKey(0))
    outlined = outline(given.task.checked(given), (), _CPU, is_double=False)
    with ExitStack() as cleanup:
        networks = Networks(outlined, {}, context, cleanup)
        outlined.task.load_networks(outlined, networks)
        probes = Probes(networks, Guidance(networks.model), context)
        # A GPU answers these at once. They take a CPU long, and change no size.
        probes.allows_mirroring = True
        with mock.patch.object(probes, "jvp_obstacle", return_value=None):
            planner = Planner(probes, is_double=False)
            return {
                gpus: planner.resolve(
                    given.with_values(hardware={"gpus": gpus, "gpu_memory": 80})
                ).plan
                for gpus in LINKS
            }


def _synthesis(plan: Settings) -> Any:
    task: Any = plan.task
    return task.synthesis_settings(plan)


def _training(plan: Settings) -> Any:
    task: Any = plan.task
    return None if task.name == "invert" else task.training()


def pass_size(plan: Settings) -> int:
    """The images that one GPU optimises at a time."""
    synthesis = _synthesis(plan)
    groups = synthesis.groups_at_once or math.ceil(synthesis.images / synthesis.group_size)
    on_each_gpu = synthesis.group_size * math.ceil(groups / plan.hardware.gpus)
    return min(on_each_gpu, synthesis.micro_batch or synthesis.group_size)


def miniature(plan: Settings, steps: int, side: int = _TINY_SIDE) -> Tree:
    """One GPU's share of ``plan``, on the narrow network and with ``steps`` in each loop."""
    tree, gpus = plan.given("json"), plan.hardware.gpus
    task = tree["task"]
    tree["hardware"]["gpus"] = 1
    for role in tree.keys() & {"model", "student"}:
        if "factory" in tree[role]:
            tree[role] |= resnet50.settings(side, width=1)
    if task["name"] == "invert":
        task |= {"images": 2 * pass_size(plan), "steps": steps}
        return tree
    tree["eval"]["holdout"] //= gpus
    if task["name"] == "quantize":
        task["images"] //= gpus
        return tree
    task |= {"steps": _WARM_UP + steps + 1, "batch_size": task["batch_size"] // gpus}
    tree["synthesis"] |= {"steps": min(steps, 8), "warmup_rounds": 0}
    if task["name"] == "prune":
        task["images"] = pass_size(plan)
    else:
        tree["synthesis"] |= {"every": 1, "groups": max(1, plan.synthesis.groups // gpus)}
    return tree


@contextmanager
def drawing_as_at_full_size() -> Iterator[None]:
    """Small images get their random numbers in fewer calls than large ones would."""
    with mock.patch.object(rng, "_BLOCK_VALUES", rng._BLOCK_VALUES * _TINY_SIDE**2 // _SIDE**2):
        yield


def timed(settings: Tree) -> Laps:
    with drawing_as_at_full_size():
        return counting.metered_job(settings, World.of(None, False, _CPU), counting.thread_seconds)


def counted(settings: Tree) -> Laps:
    """On one rank that runs its collectives, and so asks at every step whether to stop."""
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    resolve("torch._dynamo:config")  # it must load before PyTorch's functions are replaced
    with (
        mock.patch.dict(os.environ, {"RANK": "0", "WORLD_SIZE": "1", ALWAYS_COMMUNICATE: "1"}),
        mock.patch.object(dist, "rendezvous", return_value=iter([(dist.HashStore(), 0, 1)])),
        drawing_as_at_full_size(),
        # In bf16, oneDNN can give NaN as the gradient of a strided kernel on a map of one pixel.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        resolve("tests.pretend_gpu.runtime:pretend_gpus")() as gpus,
        join() as world,
        counting.Operators() as operators,
    ):
        return counting.metered_job(
            settings | {"precision": "bf16"},
            world,
            lambda: np.array([operators.calls, operators.collectives, len(gpus.waits)]),
        )


def _per_turn(laps: Laps) -> dict[str, np.ndarray]:
    """The mean of each part, and the sum of all that happens once."""
    steps = laps.get(STUDENT_STEP, [])
    costs = {name: np.mean(turns, axis=0) for name, turns in laps.items()}
    costs[REST] = np.sum([*laps[REST], *steps[:_WARM_UP], *steps[-1:]], axis=0)  # the last logs
    if steps:
        costs[STUDENT_STEP] = np.mean(steps[_WARM_UP:-1], axis=0)
    return costs


def costs_of(seconds: Laps, counts: Laps) -> dict[str, Cost]:
    by_part = _per_turn(counts)
    return {name: Cost(*value, *by_part[name]) for name, value in _per_turn(seconds).items()}


@cache
def _shapes_only() -> nn.Module:
    return resnet50.resnet50().to("meta")


@cache
def forward_flops(side: int = _SIDE) -> int:
    return 2 * count_macs(_shapes_only(), torch.empty(1, 3, side, side, device="meta"))


@dataclass(frozen=True)
class FullSize:
    """CPU seconds that depend on the size of the network or of the images, at the real size."""

    start: float  # imports, and building and probing the network
    pictures: float = 0.0  # a whole job of one step that fills the gallery, with its report
    checkpoint: float = 0.0  # of that job


def full_size_inversion(plan: Settings, start: float) -> FullSize:
    settings = merged(miniature(plan, 1, _SIDE), {"task": {"images": _GALLERY}})
    laps = timed(merged(settings, {"synthesis": {"start": 1.0}}))  # grey compresses too quickly
    pictures = float(np.sum([*laps[REST], *laps[WAVE_END]]))
    return FullSize(start, pictures, float(np.max(laps[CHECKPOINT])))


def wave_seconds(plan: Settings, costs: dict[str, Cost]) -> float:
    synthesis, images, gpus = _synthesis(plan), pass_size(plan), plan.hardware.gpus
    networks = 2 if _training(plan) and plan.synthesis.terms.disagreement.weight else 1
    schedule = schedule_of(synthesis.recipe, (_SIDE, _SIDE))
    total = 0.0
    for side, steps in Counter(x.size[0] for x in schedule.step_infos(synthesis.steps)).items():
        flops = 2 * networks * images * forward_flops(side)  # forward, and the input's gradient
        total += steps * costs[SYNTHESIS_STEP].beside(flops / FLOPS, gpus)
    measuring = images * forward_flops() / FLOPS_IN_FLOAT32 if plan.task.name == "invert" else 0
    ends = costs[WAVE_START].beside(0, gpus) + costs[WAVE_END].beside(measuring, gpus)
    return total + ends - 2 * costs[SYNTHESIS_STEP].seconds


def training_seconds(plan: Settings, step: Cost) -> float:
    training, gpus = _training(plan), plan.hardware.gpus
    # The teacher's forward pass and the student's three. The jvp doubles the student's.
    passes = 4 if plan.jvp.kind == "none" else 4 + 3 / plan.jvp.every
    flops = passes * forward_flops() * training.batch_size / gpus
    gradient_bytes = sum(weight.nbytes for weight in _shapes_only().parameters())
    ring = 2 * (gpus - 1) / gpus * gradient_bytes / LINKS[gpus][1]
    return training.steps * (step.beside(flops / FLOPS, gpus) + ring)


class Projection(NamedTuple):
    """The seconds of work that the GPUs share evenly, and of all other work."""

    shared: float
    serial: float


def projected(plan: Settings, costs: dict[str, Cost], full_size: FullSize) -> Projection:
    gpus, shared = plan.hardware.gpus, 0.0
    checkpoint = costs[CHECKPOINT].beside(0, gpus) + full_size.checkpoint
    serial = START_SECONDS + full_size.start + 2 * checkpoint
    serial += max(full_size.pictures, costs[REST].beside(0, gpus))
    if SYNTHESIS_STEP in costs:
        files = pass_size(plan) * FILE_SECONDS / THREADS if plan.task.name == "invert" else 0
        wave = max(wave_seconds(plan, costs), files)
        waves = _synthesis(plan).images / pass_size(plan) / gpus
        shared += waves * wave
        serial += (math.ceil(waves) - waves) * wave + files  # the last wave, and its files
    if STUDENT_STEP in costs:
        shared += training_seconds(plan, costs[STUDENT_STEP])
    return Projection(shared, serial + 0.01 * shared)


def print_growth(plan: Settings) -> None:
    """Files and checkpoints are included. It needs Linux."""
    print("| images of 32 pixels | CPU ms for each, with one step | other CPU s | peak MB |")
    print("| --- " * 4 + "|")
    for factor in (1, 10):
        settings = miniature(plan, 1, side=32)
        count = settings["task"]["images"] = factor * settings["task"]["images"]
        world = World.of(None, False, _CPU)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        laps = counting.metered_job(settings, world, lambda: np.array([time.process_time()]))
        waves = np.sum(laps[WAVE_END] + laps[CHECKPOINT])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"| {count:,} | {1000 * waves / count:.2f} | {np.sum(laps[REST]):.1f} | {peak:.0f} |")
    print(flush=True)


def print_job(plans: dict[int, Settings], costs: dict[str, Cost], full_size: FullSize) -> None:
    print(f"task={plans[8].task.name}, with {pass_size(plans[8])} images in a pass\n")
    print("| part | host's ms | operator calls | collectives | waits |\n" + "| --- " * 5 + "|")
    for name, (seconds, *counts) in costs.items():
        print(f"| {name} | {1000 * seconds:,.1f} | {' | '.join(f'{x:,.1f}' for x in counts)} |")
    if SYNTHESIS_STEP in costs:
        each = 1000 * costs[SYNTHESIS_STEP].seconds / pass_size(plans[8])
        print(f"\nThe host spends {each:.3f} ms on each image in a step of synthesis.")
    sizes = ", ".join(f"{name} {value:.3f}" for name, value in vars(full_size).items() if value)
    print(f"\nCPU seconds at full size: {sizes}.\n")
    print("| GPUs | images | steps x batch | projected minutes | serial s | share that scales |")
    print("| --- " * 6 + "|")
    for gpus, plan in plans.items():
        shared, serial = projected(plan, costs, full_size)
        training = _training(plan)
        learning = f"{training.steps:,} x {training.batch_size:,}" if training else ""
        print(
            f"| {gpus} | {_synthesis(plan).images:,} | {learning} | {(shared + serial) / 60:.1f} "
            f"| {serial:.0f} | {shared / (shared + serial):.0%} |"
        )
    print(flush=True)


def main() -> None:
    imports = time.process_time()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS))
    names = parser.parse_args().only
    print(f"A projection, and no measurement of a GPU. It assumes:\n\n{ASSUMPTIONS}\n", flush=True)
    plans, seconds, full_sizes = {}, {}, {}
    for name in names:
        began = time.process_time()
        plans[name] = plans_of(JOBS[name])
        full_sizes[name] = FullSize(start=imports + time.process_time() - began)
        plan = plans[name][8]
        if name == "invert":
            print_growth(plan)
            full_sizes[name] = full_size_inversion(plan, full_sizes[name].start)
        seconds[name] = timed(miniature(plan, 50 if name == "invert" else 16))
    for name in names:  # only now, since the pretend GPU changes PyTorch for good
        counts = counted(miniature(plans[name][8], 4))
        print_job(plans[name], costs_of(seconds[name], counts), full_sizes[name])


if __name__ == "__main__":
    main()
