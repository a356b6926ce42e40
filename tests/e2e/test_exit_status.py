"""The scripts return a job's own status under torchrun, and restart no job that has ended."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from tests.commands import LOOPBACK, ROOT

# Stands in for torchrun, with one rank whose job ends with $JOB_STATUS.
TORCHRUN = f"""for attempt in 1 2; do
    echo started >>starts
    {shlex.quote(sys.executable)} rank.py && exit 0
done
exit 1"""
RANK = """
import os, sys, types
from deepinv.cli import entry
status = int(os.environ["JOB_STATUS"])
sys.modules["deepinv.cli.hydra_main"] = types.SimpleNamespace(launch=lambda: status)
entry.main()
"""


def start(folder, script, torchrun, *overrides, **variables):
    """``script`` on a machine with Slurm, two GPUs, and an environment that is up to date."""
    commands = {"srun": 'shift 2; exec "$@"', "scontrol": "echo node1", "torchrun": torchrun}
    commands |= {"python": "echo 2", "pip": "exit 1"}
    for name in ("bin", "tmp"):
        (folder / name).mkdir()
    for name, body in commands.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    shutil.copy(ROOT / "pyproject.toml", folder / "installed-base.toml")
    (folder / "rank.py").write_text(RANK)
    env = os.environ | {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(folder / "tmp"),
        "DEEPINV_VENV": str(folder),
        "SLURM_JOB_ID": "5",
        "SLURM_JOB_NODELIST": "node1",
        "SLURM_JOB_NUM_NODES": "1",
    }
    command = ["bash", ROOT / "scripts" / script, *overrides]
    # Tests that run in a shell's background ignore SIGINT, and then a script could not trap it.
    hear_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, cwd=folder, env=env | variables, stderr=subprocess.PIPE, preexec_fn=hear_sigint
    )


@pytest.mark.parametrize("script", ["run", "slurm.sbatch"])
@pytest.mark.parametrize(("status", "starts"), [(0, 1), (1, 2), (2, 1), (3, 1)])
def test_only_a_crash_is_restarted(tmp_path, script, status, starts):
    with start(tmp_path, script, TORCHRUN, JOB_STATUS=str(status)) as process:
        assert process.wait(60) == status
    assert len((tmp_path / "starts").read_text().split()) == starts
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_run_script_passes_a_signal_on_and_waits_for_the_save(tmp_path, number):
    saving = "trap 'sleep 0.2; touch saved; exit 1' INT TERM; touch ready; "
    saving += "for _ in $(seq 600); do sleep 0.05; done"
    with start(tmp_path, "run", saving) as process:
        while not (tmp_path / "ready").exists() and process.poll() is None:
            time.sleep(0.02)
        time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert (tmp_path / "saved").exists()


def test_the_real_torchrun_does_not_restart_a_refused_job(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc_per_node=2"]
    torchrun = f'shift 6; exec {shlex.join(launcher)} --max-restarts=3 "$@"'
    machine = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with start(tmp_path, "slurm.sbatch", torchrun, "no_such_key=1", **machine) as process:
        errors = process.communicate(timeout=300)[1].decode()
    assert process.returncode == 2, errors
    assert errors.count("There is no such key") == 1
