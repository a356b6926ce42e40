"""The scripts and the image for a machine with GPUs, as far as one without can try them."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.resnet50 import resnet50
from deepinv.distributed.group import ALWAYS_COMMUNICATE
from deepinv.distributed.launch import join
from deepinv.evaluation.cost import count_macs
from deepinv.jobs.settings import task_names
from deepinv.synthesis.image_optimizer import ImageOptimizer
from scripts import gpu_check, selfcheck
from scripts.gpu_check import Step
from tests import faults, kinds, tiny
from tests.commands import ROOT, SMALL, composed, shared_figures, train
from tests.reference import close

HANGING = """import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"], start_new_session=1)
print("child", child.pid)
time.sleep(99)"""


def test_the_check_goes_on_after_a_crash_and_a_hang(tmp_path):
    steps = [
        Step("crash", ["-c", "raise SystemExit('no kernel image')"], 60),
        Step("hang", ["-c", HANGING], 3),
        Step("last", ["-c", "import os; print('hub', os.environ['HF_HUB_OFFLINE'])"], 60),
    ]
    assert gpu_check.check(steps, tmp_path / "results.md") == 1
    text = (tmp_path / "results.md").read_text()
    outcomes = re.findall(r"^\| \w+ \| (.*) \| \d+ \|$", text, re.MULTILINE)
    assert outcomes == ["FAILED with status 1", "FAILED: out of time", "ok"]
    assert "1 of 3 steps passed" in text and "\nno kernel image\n" in text and "\nhub 1\n" in text
    for pid in map(int, re.findall(r"^child (\d+)", text, re.MULTILINE)):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert gpu_check.check(steps[2:], tmp_path / "results.md") == 0


def test_steps_that_all_hang_each_get_a_turn_within_ten_minutes(tmp_path):
    steps, turns = gpu_check.all_steps(tmp_path), []

    def hang(step, seconds):
        turns.append(seconds)
        return gpu_check.Result(step, "FAILED: out of time", seconds, "")

    with (
        mock.patch.object(gpu_check, "run", hang),
        mock.patch.object(gpu_check, "time", mock.Mock(monotonic=lambda: sum(turns))),
    ):
        gpu_check.check(steps, tmp_path / "results.md")
    assert len(turns) == len(steps) and min(turns) >= 15 and sum(turns) < 600


def test_the_check_has_a_job_of_each_task():
    tasks = {
        composed(*words.format(data=".").split()).task.name for words in gpu_check.JOBS.values()
    }
    assert tasks == set(task_names())


def test_missing_packages_are_named_before_any_step(tmp_path):
    assert not gpu_check.missing_packages(gpu_check.all_steps(tmp_path))
    bare = [sys.executable, "-S", ROOT / "scripts/gpu_check.py"]  # without site-packages
    result = subprocess.run(bare, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(
        r"error: .*pip install torch .*hydra-core .*psutil .*pytest\n", result.stderr
    )


def on_one_rank(gpus, function, *args):
    """The collectives that reach NCCL, in the environment that the check gives its steps."""
    probe = Step("", ["-c", f"import os; print(end=os.environ['{ALWAYS_COMMUNICATE}'])"], 60)
    env = {"RANK": "0", "WORLD_SIZE": "1", ALWAYS_COMMUNICATE: gpu_check.run(probe, 60).output}
    seen, stock = set(), gpus._collective

    def collective(func, args, tensors):
        seen.update([func.overloadpacket.__name__] * tensors[0].is_cuda)
        stock(func, args, tensors)

    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 1)])),
        mock.patch.object(gpus, "_collective", collective),
    ):
        assert not function(*args)
    assert seen >= {"allgather_", "alltoall_base_", "allreduce_"}, seen


def selfcheck_without_data_parallel():
    del os.environ[ALWAYS_COMMUNICATE]
    layers = SimpleNamespace(**vars(torch.nn) | {"DataParallel": lambda model, _: model})
    no_cudnn = torch.backends.cudnn.flags(enabled=False)  # whose RNN kernels are not emulated
    names = "Stream", "Event", "current_stream", "stream"  # FSDP's, which do nothing on the CPU
    no_streams = mock.patch.multiple(torch.cuda, **{k: getattr(torch.cpu, k) for k in names})
    with mock.patch.object(selfcheck, "nn", layers), no_cudnn, no_streams:
        return selfcheck.main()


def test_one_gpu_runs_its_collectives_through_nccl(pretend, tmp_path):
    pretend.on_gpus(on_one_rank, selfcheck_without_data_parallel)
    job = [*SMALL, *tiny.TEACHER, *faults.STUDENT, "precision=fp64"]
    pretend.on_gpus(on_one_rank, train, tmp_path / "gpu", *job)
    train(tmp_path / "cpu", *job, "hardware.gpus=1")
    close(shared_figures(tmp_path / "gpu"), shared_figures(tmp_path / "cpu"), 1e-6)


def benchmark_on_a_gpu(gpus):
    sys.path.append(str(ROOT / "benchmarks"))
    from benchmarks import steps as benchmark

    model = ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES]
    device, peaks, held = torch.device("cuda", 0), [], []

    def measured(steps, *_):
        before = torch.cuda.memory_allocated()
        costs = interleaved(steps, 2, device)
        peaks.extend(one.peak for one in costs.values())
        held.append(torch.cuda.memory_allocated() - before)
        return costs

    interleaved = benchmark.interleaved
    with mock.patch.object(benchmark, "interleaved", measured):
        assert len(benchmark.rows(model, 16, 2, device)) == len(peaks) == 12
    assert held[0] < sum(peaks) / 4, (held, peaks)


def test_the_benchmarks_contenders_share_the_gpus_memory(pretend):
    pretend.on_gpus(benchmark_on_a_gpu)


def speeds_on_two_gpus(gpus):
    """With a clock on which each step takes a second."""
    sys.path.append(str(ROOT / "benchmarks"))
    from benchmarks import gpu_speed

    model = {"factory": "tests.tiny:teacher", "input_size": [1, 28, 28], "mean": [0], "std": [1]}
    passes, step = [], ImageOptimizer.step

    def counted_step(self, stack, *args):
        passes.append(stack.total)
        return step(self, stack, *args)

    with (
        mock.patch.object(ImageOptimizer, "step", counted_step),
        mock.patch.object(gpu_speed, "time", mock.Mock(perf_counter=passes.__len__)),
        mock.patch("deepinv.jobs.recipe_plan.images_per_pass", return_value=64),
        join() as world,
    ):
        speeds = [speed[:3] for speed in gpu_speed.compare(world, model, steps=2)]
    if world.is_main:
        assert speeds == [(1, 64, 64), (1, 32, 32), (2, 64, 128)]
        assert passes == [64] * 4 + [32] * 4 + [64] * 4


def test_one_gpu_is_timed_at_several_sizes_of_pass_and_against_all(pretend):
    pretend.on_gpus(speeds_on_two_gpus, ranks=2)


def test_the_real_size_is_that_of_resnet50():
    with mock.patch("torch.optim.swa_utils.update_bn"), torch.device("meta"):
        model = resnet50()
    assert sum(weight.numel() for weight in model.parameters()) == 25_557_032
    assert count_macs(model, torch.empty(1, 3, 224, 224, device="meta")) == 4_089_184_256


def test_the_image_has_a_compiler_and_what_the_experiments_and_the_check_need():
    tomllib = pytest.importorskip("tomllib")
    text = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.findall(r'pip install .*"\.\[(.*)\]"', text)[0].split(",")
    packages = [one for extra in extras for one in project["optional-dependencies"][extra]]
    assert {"timm", "pytest"} <= {one.partition(">")[0] for one in packages}
    assert re.search(r"apt-get install .*g\+\+", text) and "COPY tests tests" in text
    assert "COPY benchmarks benchmarks" in text
