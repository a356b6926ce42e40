"""The scripts and the image for a machine with GPUs, as far as one without can try them."""

import re
import sys
from unittest import mock

import psutil
import pytest
import torch

from scripts import gpu_check
from scripts.gpu_check import Step
from tests import kinds
from tests.commands import ROOT, composed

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
    assert tasks == {path.stem for path in ROOT.glob("conf/task/*.yaml")}


def benchmark_on_a_gpu(gpus):
    sys.path.append(str(ROOT / "scripts"))
    from scripts import benchmark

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
        assert len(benchmark.rows(model, 16, 2, device)) == len(peaks) == 10
    assert held[0] < sum(peaks) / 4, (held, peaks)


def test_the_benchmarks_contenders_share_the_gpus_memory(pretend):
    pretend.on_gpus(benchmark_on_a_gpu)


def test_the_image_has_a_compiler_and_what_the_experiments_and_the_check_need():
    tomllib = pytest.importorskip("tomllib")
    text = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.findall(r'pip install .*"\.\[(.*)\]"', text)[0].split(",")
    packages = [one for extra in extras for one in project["optional-dependencies"][extra]]
    assert {"timm", "pytest"} <= {one.partition(">")[0] for one in packages}
    assert re.search(r"apt-get install .*g\+\+", text) and "COPY tests tests" in text
