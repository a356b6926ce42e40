"""The plan follows ``hardware.*``, and nothing else of the machine."""

import pytest
import yaml

from deepinv.distributed.group import Group
from deepinv.evaluation.cost import activation_bytes
from deepinv.synthesis.builder import _sharing
from tests import kinds, tiny
from tests.commands import cpu_context, planned, train
from tests.networks import any_size
from tests.resuming import cut_off

GPUS = ["hardware.gpus=8", "hardware.gpu_memory=80"]


def plan_at(side, *overrides, **options):
    fed = [f"model.input_size=[3,{side},{side}]", "model.mean=[0]", "model.std=[1]"]
    return planned(*fed, *overrides, model=any_size(), student=any_size(), **options)


@pytest.mark.parametrize("task", ["invert", "calibrate", "quantize", "prune", "distill"])
@pytest.mark.parametrize("side", [32, 224])
def test_every_gpu_gets_whole_groups(task, side):
    plan = plan_at(side, f"task={task}", *GPUS)
    settings = plan.task.synthesis_settings(plan)
    groups = -(-settings.images // settings.group_size)
    splits_groups, groups_per_pass = _sharing(settings, groups, any_size(), ranks=8)
    assert not splits_groups
    if task == "invert":
        assert groups_per_pass * settings.group_size * 8 == settings.images >= 8 * 512


@pytest.mark.parametrize("gigabytes", [0.002, 0.05, 1])
def test_a_pass_fits_the_memory_and_fills_a_good_part_of_it(gigabytes):
    plan = plan_at(224, "task=invert", "hardware.gpus=2", f"hardware.gpu_memory={gigabytes}")
    fed = {"input_size": (3, 224, 224), "mean": [0.0], "std": [1.0]}
    used = plan.task.micro_batch * activation_bytes(kinds.wrapped(any_size(), **fed))
    assert 0.2 < used / (gigabytes * 2**30) < 0.7


def test_a_given_value_wins_and_a_smaller_pass_changes_nothing_else():
    usual = plan_at(224, "task=invert", *GPUS).task
    assert plan_at(224, "task=invert", *GPUS, "task.images=5").task.images == 5
    smaller = plan_at(224, "task=invert", *GPUS, "task.micro_batch=8").task
    assert smaller.model_copy(update={"micro_batch": usual.micro_batch}) == usual


def plan_on_ranks(expected):
    assert plan_at(32, context=cpu_context(group=Group.of())).given() == expected


def test_ranks_on_a_cpu_do_not_change_the_plan(ranks):
    ranks.run(plan_on_ranks, plan_at(32).given())


def measured(gpus, folder):
    train(folder, "task=invert", *tiny.TEACHER, "task.steps=1", "task.images=4")
    hardware = yaml.safe_load((folder / "config.yaml").read_text())["hardware"]
    assert hardware == {"gpus": 2, "gpu_memory": 16.0}


@pytest.mark.slow
def test_gpus_are_measured(pretend, tmp_path):
    pretend.on_gpus(measured, tmp_path, ranks=2)


@pytest.mark.slow
def test_a_resumed_job_keeps_the_plan_of_the_machine_that_began_it(tmp_path):
    job = ["task=calibrate", *tiny.TEACHER, "task.steps=2"]
    assert not cut_off(tmp_path, [*job, "hardware.gpus=3"], 1)
    train(tmp_path, *job)
    assert len(list(tmp_path.glob("images/*.png"))) == 3 * 64
