"""The command line on pretend GPUs, which raise where CUDA and NCCL would."""

from unittest import mock

import pytest
import torch

from deepinv.jobs.loss_check import LossCheck
from tests import kinds, resuming
from tests.commands import INVERT, SMALL, shared_figures, summary, train
from tests.reference import close
from tests.vendor import vendor_file

MODEL = ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES]
STUDENT = ["student=custom", "student.factory=tests.kinds:build", "+student.options.width=4"]
FEW = ["task.images=5", "task.steps=2"]
RECOVERY = ["task.recovery.steps=2", "task.recovery.batch_size=5"]
TASKS = {
    "distill": [*SMALL, *STUDENT, "controls=true", "eval.data={images}"],
    "pruned": ["student=pruned", *SMALL, "task.images=5", "eval.holdout=2"],
    "quantize": ["task=quantize", *FEW, "eval.data={images}", "eval.holdout=2"],
    "quantize pruned": ["task=quantize", "student=pruned", *FEW, *RECOVERY],
    "calibrate": ["task=calibrate", *FEW],
    "invert": [*INVERT, "task.micro_batch=1", "statistics.carry=0.5", "eval.data={images}"],
    "inspect": ["task=inspect", "task.data={images}"],
    "ntk": ["task=ntk", "task.data={images}"],
    "pretrain": ["task=pretrain", "task.data={images}", "task.steps=2", "task.batch_size=5"],
}


def job(gpus, folder, overrides, **options):
    assert not train(folder, *overrides, **options)
    assert gpus.used == gpus.current


@pytest.mark.parametrize("task", TASKS)
def test_a_task_on_one_gpu_and_on_two(task, pretend, class_folders, tmp_path):
    """With the GPU's default precision, and in float64 with the CPU's figures."""
    overrides = [*MODEL, *(one.format(images=class_folders) for one in TASKS[task])]
    pretend.on_gpus(job, tmp_path / "one", overrides)
    pretend.on_gpus(job, tmp_path / "two", [*overrides, "precision=fp64"], ranks=2)
    train(tmp_path / "cpu", *overrides, "precision=fp64", "hardware.gpus=2")
    assert summary(tmp_path / "one")["device"] == summary(tmp_path / "two")["device"] == "cuda"
    assert summary(tmp_path / "two")["world_size"] == 2
    close(shared_figures(tmp_path / "two"), shared_figures(tmp_path / "cpu"), 1e-6)


def exported(gpus, folder):
    job(gpus, folder, [*MODEL, *SMALL, *STUDENT, "precision=fp16"], export=True, report=True)


def test_a_student_of_fp16_is_exported_for_the_cpu(pretend, tmp_path):
    pretend.on_gpus(exported, tmp_path)
    program = torch.export.load(tmp_path / "student.pt2").module()
    assert program(torch.rand(2, 3, 8, 12)).isfinite().all()


def test_an_onnx_model(pretend, tmp_path):
    pytest.importorskip("onnx2torch")
    model = ["model=onnx", f"model.weights={vendor_file(tmp_path, 13)}"]
    model += ["model.mean=[0.5]", "model.std=[0.3]"]
    pretend.on_gpus(job, tmp_path / "run", ["task=quantize", *FEW, *model])
    assert summary(tmp_path / "run")["device"] == "cuda"


def test_a_comparison_of_two_files(pretend, tmp_path):
    pytest.importorskip("onnx2torch")
    path = vendor_file(tmp_path, 13)
    words = ["task=compare", f"task.candidate={path}", "model=onnx", f"model.weights={path}"]
    words += ["model.mean=[0.5]", "model.std=[0.3]", "eval.holdout=2"]
    pretend.on_gpus(job, tmp_path / "run", words)
    assert summary(tmp_path / "run")["channel_error"] < 0.01


def cut_off(gpus, folder, overrides, saves):
    assert not resuming.cut_off(folder, overrides, saves)


@pytest.mark.parametrize("task", ["distill", "invert"])
def test_a_job_moves_from_the_cpu_to_a_gpu_and_back(task, pretend, class_folders, tmp_path):
    overrides = [*MODEL, *(one.format(images=class_folders) for one in TASKS[task])]
    overrides += ["precision=fp64", "controls=false"]
    train(tmp_path / "whole", *overrides)
    cut_off(None, tmp_path / "moved", overrides, 2)
    pretend.on_gpus(cut_off, tmp_path / "moved", overrides, 3)
    train(tmp_path / "moved", *overrides)
    close(shared_figures(tmp_path / "moved"), shared_figures(tmp_path / "whole"), 1e-7)


def planted(gpus, folder, module):
    with (
        mock.patch(f"deepinv.{module}.to_device", lambda x, *_: x),
        pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"),
    ):
        train(folder, *MODEL, *SMALL, *STUDENT)


@pytest.mark.parametrize("module", ["synthesis.loss", "compression.replay_pool"])
def test_a_planted_missing_transfer_is_caught(module, pretend, tmp_path):
    pretend.on_gpus(planted, tmp_path, module)


def steps_never_wait(gpus, folder, overrides):
    """Between the losses of two steps in the middle of a loop, where nothing is logged or saved."""
    steps, on_losses = {}, LossCheck.add

    def watch(self, step, losses, control=""):
        if losses:
            kind = "synthesis" if "statistics" in losses else "student"
            steps.setdefault(kind, []).append(gpus.waits)
            gpus.waits = []
        on_losses(self, step, losses, control)

    with mock.patch.object(LossCheck, "add", watch):
        train(folder, *MODEL, *overrides)
    assert len(steps) == 1 + ("task=invert" not in overrides)
    for name, waits in steps.items():
        assert waits[0], "the first step does copy to the GPU and read from it"
        assert waits[2:5] == [[]] * 3, (name, waits[2:5])


ONE_BATCH = ["task.images=5", "task.steps=6", "task.batch_size=5"]
LOOP = [*ONE_BATCH, "synthesis.batch_size=5", "synthesis.steps=6", "synthesis.warmup_rounds=0"]


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        (["task=invert", *ONE_BATCH], 2),
        (["task=invert", *ONE_BATCH, "synthesis=plain_pixels", "task.micro_batch=2"], 1),
        ([*STUDENT, *LOOP, "synthesis=generator", "jvp.every=2"], 2),
        ([*STUDENT, *LOOP, "synthesis=fields", "jvp.kind=match", "task.optimizer=adamw"], 1),
        (["student=pruned", *LOOP], 1),
    ],
)
def test_no_step_of_synthesis_or_training_waits_for_the_gpu(overrides, ranks, pretend, tmp_path):
    pretend.on_gpus(steps_never_wait, tmp_path, overrides, ranks=ranks)


def under_coarse_tf32(gpus, folder, overrides):
    gpus.tf32_bits = 2
    job(gpus, folder, overrides)


def test_tf32_fails_no_check_of_an_onnx_file_or_of_a_resumed_model(pretend, tmp_path):
    pytest.importorskip("onnx2torch")
    model = ["model=onnx", f"model.weights={vendor_file(tmp_path, 13)}"]
    overrides = ["task=invert", *FEW, *model, "model.mean=[0.5]", "model.std=[0.3]"]
    cut_off(None, tmp_path / "run", overrides, 1)
    pretend.on_gpus(under_coarse_tf32, tmp_path / "run", overrides)
    assert summary(tmp_path / "run")["device"] == "cuda"
