"""The benchmark that projects jobs onto GPUs: how it splits a job, and how it adds it up."""

from importlib import import_module
from unittest import mock

import numpy as np
import pytest

from deepinv.synthesis.image_optimizer import ImageOptimizer
from tests.commands import ROOT, cpu_context, planned

MODEL = {"factory": "tests.tiny:teacher", "input_size": [1, 28, 28], "mean": [0.3], "std": [0.4]}


@pytest.fixture
def projection(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("projection")


def test_each_step_is_charged_to_its_part_of_the_wave(projection):
    task = {"name": "invert", "images": 8, "batch_size": 4, "steps": 5}
    spy = mock.patch.object(ImageOptimizer, "step", autospec=True, side_effect=ImageOptimizer.step)
    with spy as step:
        laps = projection.counting.metered_job(
            {"task": task, "model": MODEL}, cpu_context().world, lambda: np.array([step.call_count])
        )
    steps = {name: np.concatenate(turns).tolist() for name, turns in laps.items()}
    assert steps.pop(projection.WAVE_START) == steps.pop(projection.WAVE_END) == [1, 1]
    assert steps.pop(projection.SYNTHESIS_STEP) == [1] * 6
    assert steps[projection.CHECKPOINT] == [0] and not any(steps[projection.REST])


def test_a_projection_by_hand(projection, monkeypatch):
    """Two and a half waves of ten steps, in which the GPU is slower than the host."""
    sizes = ["task.images=10240", "task.micro_batch=512", "task.steps=10", "hardware.gpus=8"]
    plan = planned("task=invert", "synthesis.stages=[[1.0,1.0]]", *sizes)
    monkeypatch.setattr(projection, "forward_flops", lambda side=224: 1e14 / 1024)
    costs = {
        projection.WAVE_START: projection.Cost(seconds=0.5),
        projection.SYNTHESIS_STEP: projection.Cost(seconds=0.25),
        projection.WAVE_END: projection.Cost(seconds=1.0, waits=3),
        projection.CHECKPOINT: projection.Cost(seconds=2.0),
        projection.REST: projection.Cost(seconds=7.0),
    }
    wave = 10 * 1.0 + (0.5 - 0.25) + (1.0 - 0.25) + 2.0  # the last is the pass in float32
    files = 512 * 0.018 / 4
    serial = 15 + 3.0 + 7.0 + 2 * 2.0 + 0.5 * wave + files + 0.01 * 2.5 * wave
    found = projection.projected(plan, costs, projection.FullSize(start=3.0))
    assert found == pytest.approx((2.5 * wave, serial))
