"""A student's step as the plan shapes it for GPUs."""

import pytest
import torch.distributed as dist

from deepinv.training.trainer import Trainer
from tests import resuming
from tests.commands import planned, shared_figures, train
from tests.ranks import average
from tests.reference import close
from tests.step_counts import counted_steps

FACTORY = "tests.step_counts:thin_resnet50"
NETWORKS = ["model=custom", f"model.factory={FACTORY}", "model.input_size=[3,32,32]"]
NETWORKS += ["model.mean=[0.5]", "model.std=[0.25]", "student=custom", f"student.factory={FACTORY}"]
NETWORKS += ["task.flip=true"]
SHALLOW = ["+model.options.depths=[1,1]", "+student.options.depths=[1,1]", "task.inherit=false"]
EIGHT_GPUS = ["hardware.gpus=8", "hardware.gpu_memory=80"]
FEW_IMAGES = ["synthesis.batch_size=4", "synthesis.steps=1", "synthesis.groups=1"]
TRAINING = ["task.steps=5", "task.batch_size=7", "task.hint_every=3", "jvp.every=2", "log_every=1"]
SHORT_JOB = [*NETWORKS, *SHALLOW, *FEW_IMAGES, *TRAINING, "synthesis.every=4"]

# Half of what version 0.4 made when these targets were set. This counter finds more in it.
MAX_CALLS = 4682 // 2
MAX_CALLS_WITH_JVP = 10464 // 2
DDP_BUCKETS = 2


def check_counts(gpus, folder):
    job = [
        "model.output=classification",  # as a trained one is read
        "task.steps=6",
        "task.batch_size=128",
        "synthesis.every=99",
        "task.stages=[images,distill]",
    ]
    with counted_steps(gpus.waits) as steps:
        train(folder, *NETWORKS, *EIGHT_GPUS, *FEW_IMAGES, *job)
    # The first of them includes the row that is logged after the job's first step.
    for number, (calls, waits) in enumerate(steps[1:], start=2):
        collectives = sum(count for name, count in calls.items() if name.startswith("c10d."))
        assert collectives - DDP_BUCKETS <= 4, calls
        assert calls.total() <= (MAX_CALLS if number % 4 else MAX_CALLS_WITH_JVP), calls.total()
        assert not waits
    assert [calls["aten.linalg_cholesky_ex"] for calls, _ in steps] == [0, 0, 0, 2, 0]


def test_a_resnet50_takes_few_calls_and_collectives_and_never_waits(pretend, tmp_path):
    pretend.on_gpus(check_counts, tmp_path, ranks=2)


def run(folder, *overrides):
    train(folder, *SHORT_JOB, *overrides)


def test_hints_fitted_every_few_steps_are_the_same_on_any_ranks(ranks, tmp_path):
    run(tmp_path / "one", "precision=fp64")
    ranks.run(run, tmp_path / "three", "precision=fp64")
    close(shared_figures(tmp_path / "three"), shared_figures(tmp_path / "one"), 1e-7)


def check_resume(folder):
    job, update = [*SHORT_JOB, "task.sync_batchnorm=false", "checkpoint_every=2"], Trainer.update
    train(folder / "whole", *job)

    def dying_update(trainer, loss):
        if trainer.done == 2:  # the hints were last fitted two steps ago
            raise resuming.Killed
        update(trainer, loss)
        for buffer in trainer.state_dict()["buffers"]:
            close(average(buffer.double()), buffer, 1e-14)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(resuming.Killed):
        patch.setattr(Trainer, "update", dying_update)
        train(folder / "cut", *job)
    train(folder / "cut", *job)
    if dist.get_rank() == 0:
        assert resuming.results(folder / "cut") == resuming.results(folder / "whole")


def test_a_job_with_batchnorm_on_each_rank_resumes_bit_for_bit(ranks, tmp_path):
    ranks.run(check_resume, tmp_path)


def test_too_few_images_for_a_ranks_own_batchnorm_are_refused(ranks, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="SystemExit: 2"):
        ranks.run(run, tmp_path, "task.sync_batchnorm=false", "task.batch_size=5")


@pytest.mark.parametrize(
    ("overrides", "is_synced"),
    [
        ([*NETWORKS, *EIGHT_GPUS], False),
        ([*NETWORKS, *EIGHT_GPUS, "task.batch_size=64"], True),
        ([*NETWORKS, "hardware.gpus=0"], True),
        (EIGHT_GPUS, True),
    ],
)
def test_only_a_large_student_with_enough_images_keeps_batchnorm_local(overrides, is_synced):
    assert planned(*overrides, "jvp.kind=none").task.sync_batchnorm is is_synced


@pytest.mark.parametrize("task", ["task=distill", "task=pretrain"])
def test_the_batch_fits_the_memory_and_the_rate_follows_it(task):
    def training(memory, *overrides):
        return planned(task, "hardware.gpus=8", f"hardware.gpu_memory={memory}", *overrides).task

    large, small = training(80), training(0.01)
    assert small.batch_size < large.batch_size
    assert small.lr < large.lr
    assert training(80, f"task.batch_size={small.batch_size}").lr == small.lr
