"""Check this machine's GPUs in under ten minutes, with no network, and write one file of results.

    scripts/gpu_check [--output gpu_check.md] [--only selfcheck distill ...]

It runs the self-check, ResNet-50 on one GPU and on all, a short job of each task, the benchmark
and the GPU tests. Each is a process of its own, so a crash or a hang costs only that step. Even one
GPU runs its collectives through NCCL. Exits with 1 if a package is missing, or any step fails.
"""

import argparse
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_SECONDS = 580  # for all steps
_LEAST_SECONDS = 15  # kept back for each later step, about what a job takes to start
_KEPT_LINES = 120  # at each end of a step's output
_OFFLINE = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
_MODULES = {"hydra-core": "hydra", "pillow": "PIL", "pyyaml": "yaml"}
_TORCHRUN = "-m torch.distributed.run --nproc_per_node=gpu --rdzv-backend=c10d"
_LOOPBACK = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
_MACHINE = """import torch
from deepinv.distributed.machine import claim_device
print("PyTorch", torch.__version__, "CUDA", torch.version.cuda, flush=True)
assert claim_device().type == "cuda", "PyTorch sees no GPU"
print("cuDNN", torch.backends.cudnn.version(), "NCCL", torch.cuda.nccl.version())
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))"""

_FEW = "task.images=128 task.batch_size=128 task.steps=20"
_RESNET50 = (
    "model=custom model.factory=benchmarks/resnet50.py:resnet50 model.input_size=[3,224,224] "
    "model.mean=[0.5] model.std=[0.25]"
)
JOBS = {
    "resnet50": f"task=invert task.steps=20 {_RESNET50}",
    "distill": "task.steps=60",
    "prune": "task=prune task.steps=20 task.images=128",
    "quantize": f"task=quantize {_FEW}",
    "compare": "task=compare task.candidate=tests.candidates:bundled_teacher",
    "calibrate": f"task=calibrate {_FEW}",
    "invert": f"task=invert {_FEW} precision=fp16",
    "inspect": "task=inspect",
    "ntk": "task=ntk task.images=64",
    "pretrain": "task=pretrain task.steps=30 task.data={data}",
}


class Step(NamedTuple):
    """Arguments for Python, and the most seconds that they may take."""

    name: str
    arguments: list[str]
    seconds: float


class Result(NamedTuple):
    step: Step
    outcome: str
    seconds: float
    output: str


def all_steps(folder: Path) -> list[Step]:
    """The jobs write under ``folder``. The bundled test images stand in for training data."""
    (data := folder / "data").mkdir()
    for file in (ROOT / "deepinv/assets/fashion-test").glob("t10k-*"):
        shutil.copy(file, data / file.name.replace("t10k", "train"))
    torchrun = f"{_TORCHRUN} {_LOOPBACK}".split()

    def job(name: str) -> Step:
        settings = [word.format(data=data) for word in JOBS[name].split()]
        return Step(name, [*torchrun, "train.py", *settings, f"output_dir={folder / name}"], 90)

    tests = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/test_gpu*.py"))
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    return [
        Step("machine", ["-c", _MACHINE], 60),
        Step("selfcheck", [*torchrun, "scripts/selfcheck.py"], 90),
        Step("speed", [*torchrun, "benchmarks/gpu_speed.py"], 120),
        *map(job, JOBS),
        Step("benchmark", ["scripts/benchmark.py", "--rounds=3", "--models", _RESNET50], 90),
        Step("tests", [*pytest, *tests], _SECONDS),
    ]


def missing_packages(steps: Sequence[Step]) -> list[str]:
    """Of those that deepinv depends on, and of pytest if ``steps`` need it."""
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    listed = project.partition("\ndependencies = [")[2].partition("\n]")[0]
    names = re.findall(r'^\s*"([\w-]+)', listed, re.MULTILINE)
    if any("pytest" in step.arguments for step in steps):
        names.append("pytest")
    return [name for name in names if not _is_installed(name)]


def _is_installed(package: str) -> bool:
    with suppress(ImportError):
        return bool(importlib.util.find_spec(_MODULES.get(package, package.replace("-", "_"))))
    return False


def _kill_with_children(process: Any) -> None:
    """torchrun's ranks have sessions of their own, which a signal to its group would miss."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        for one in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


def run(step: Step, seconds: float) -> Result:
    import psutil  # only now, since it may be among the missing packages

    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | _OFFLINE | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    env["DEEPINV_ALWAYS_COMMUNICATE"] = "1"
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, *step.arguments]
        process = psutil.Popen(
            command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            status = process.wait(seconds)
            outcome = f"FAILED with status {int(status)}" if status else "ok"
        except psutil.TimeoutExpired:
            outcome = "FAILED: out of time"
        finally:
            _kill_with_children(process)
        log.seek(0)
        return Result(step, outcome, time.monotonic() - started, log.read())


def _excerpt(output: str) -> str:
    """The start and the end: torchrun's own traceback follows the one that matters."""
    lines = output.splitlines()
    if len(lines) > 2 * _KEPT_LINES:
        lines[_KEPT_LINES:-_KEPT_LINES] = [f"... {len(lines) - 2 * _KEPT_LINES} lines ..."]
    return "\n".join(lines)


def report(results: Sequence[Result], total: int) -> str:
    passed = sum(one.outcome == "ok" for one in results)
    lines = [f"# GPU check: {passed} of {total} steps passed", ""]
    lines += ["| step | outcome | seconds |", "| --- | --- | --- |"]
    lines += [f"| {one.step.name} | {one.outcome} | {one.seconds:.0f} |" for one in results]
    for step, _, _, output in results:
        command = shlex.join(["python", *step.arguments])
        lines += ["", f"## {step.name}", "", "```", f"$ {command}", _excerpt(output), "```"]
    return "\n".join([*lines, ""])


def check(steps: Sequence[Step], output: Path, seconds: float = _SECONDS) -> int:
    """Run all ``steps`` within ``seconds``. The file is written after each, to outlast a kill."""
    deadline = time.monotonic() + seconds
    results: list[Result] = []
    output.write_text(report(results, len(steps)), encoding="utf-8")
    for later, step in zip(reversed(range(len(steps))), steps, strict=True):
        left = deadline - time.monotonic() - later * _LEAST_SECONDS
        results.append(result := run(step, max(0, min(step.seconds, left))))
        print(f"{step.name:<10} {result.seconds:4.0f} s  {result.outcome}", flush=True)
        output.write_text(report(results, len(steps)), encoding="utf-8")
    print(f"Results: {output}")
    return int(any(one.outcome != "ok" for one in results))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        steps = all_steps(Path(folder))
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
        parser.add_argument("--only", nargs="+", choices=[step.name for step in steps])
        options = parser.parse_args()
        chosen = [step for step in steps if not options.only or step.name in options.only]
        if missing := " ".join(missing_packages(chosen)):
            sys.exit(f"error: {sys.executable} lacks packages. Run: pip install {missing}")
        try:
            return check(chosen, options.output)
        except OSError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())
