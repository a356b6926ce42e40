"""Time the inversion of ResNet-50 on one GPU at three sizes of pass, and then on all GPUs.

    torchrun --nproc_per_node=gpu benchmarks/gpu_speed.py [--steps 40]

The network is untrained, and takes 224 pixels. Every GPU makes two passes of images, of which
the second is timed, with its measurement and without files.
"""

import argparse
import time
from typing import Any, NamedTuple

import resnet50
import torch

import deepinv
from deepinv.distributed.launch import World, join
from deepinv.jobs.observer import Observer
from deepinv.jobs.plan import Planner
from deepinv.jobs.settings import Settings
from deepinv.synthesis.engine import Wave


class Speed(NamedTuple):
    """``rate`` is the images that get a step each second, on all ``gpus`` together."""

    gpus: int
    pass_size: int
    rate: float
    gigabytes: float


class _TwoWaves(Observer):
    """Shortens a job to two waves, and notes when each ends. By then the GPU has caught up."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_plan(self, plan: Settings, planner: Planner) -> Settings:
        task: Any = plan.task
        self.gpus = planner.probes.context.group.size
        self.pass_size = task.micro_batch or task.batch_size
        self.wave_size = self.gpus * max(self.pass_size, task.batch_size)
        return plan.with_values(task={"images": 2 * self.wave_size})

    def on_images(self, wave: Wave) -> None:
        self.ends.append(time.perf_counter())


def speed(model: dict[str, Any], steps: int, **options: Any) -> Speed:
    waves = _TwoWaves()
    torch.cuda.reset_peak_memory_stats()
    deepinv.run(
        "invert",
        model=model,
        steps=steps,
        observers=[waves],
        progress=False,
        keep_images=False,
        **options,
    )
    first, second = waves.ends
    rate = waves.wave_size * steps / (second - first)
    return Speed(waves.gpus, waves.pass_size, rate, torch.cuda.max_memory_allocated() / 1e9)


def compare(world: World, model: dict[str, Any], steps: int) -> list[Speed]:
    """On rank 0, the speeds that it prints. The first is that of the default pass on one GPU."""
    speeds = []

    def show(measured: Speed) -> None:
        speeds.append(measured)
        gpus, pass_size, rate, gigabytes = measured
        times = rate / speeds[0].rate
        print(f"| {gpus} | {pass_size} | {rate:,.0f} | {times:.2f} | {gigabytes:.1f} |", flush=True)

    if world.is_main:
        print("| GPUs | `task.micro_batch` | image steps a second | times the first | peak GB |")
        print("| --- " * 5 + "|")
        show(speed(model, steps, sync=False))
        default = speeds[0].pass_size
        for pass_size in dict.fromkeys([max(32, default // 4), 32]):  # 32 is one group
            if pass_size < default:
                show(speed(model, steps, sync=False, micro_batch=pass_size))
    world.barrier()
    if world.group.size > 1:
        together = speed(model, steps)
        if world.is_main:
            show(together)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    with join() as world:
        if world.device.type != "cuda":
            parser.exit(1, "error: PyTorch sees no GPU\n")
        compare(world, resnet50.settings(), options.steps)


if __name__ == "__main__":
    main()
