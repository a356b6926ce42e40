"""The scripts that users run: the example loop, the self-check, the dashboard and Slurm's."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from PIL import Image

from benchmarks import compare_release
from scripts import detection_ap, own_loop, selfcheck
from tests.commands import ROOT, SMALL, launch, summary, train, wandb_records
from tests.reference import close


def rows(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def check_own_loop(expected):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        own_loop.train(torch.device("cpu"), 3, fp64=True)
    close(rows(output.getvalue()), expected if dist.get_rank() == 0 else [])


def test_own_loop_logs_the_values_of_one_process(ranks, tmp_path):
    alone = launch("scripts/own_loop.py", "--steps=3", "--fp64", cwd=tmp_path)
    expected = rows(alone.stdout)
    assert len(expected) == 3, alone.stderr
    ranks.run(check_own_loop, expected)
    autocast = launch("scripts/own_loop.py", "--steps=3", cwd=tmp_path, ranks=2)
    assert autocast.returncode == 0, autocast.stderr
    close(rows(autocast.stdout), expected, 1e-2)


def check_selfcheck():
    assert selfcheck.main() == 0
    convert = selfcheck.deepinv.convert_sync_batchnorm
    selfcheck.deepinv.convert_sync_batchnorm = lambda model: model
    try:
        assert selfcheck.main() == 1
    finally:
        selfcheck.deepinv.convert_sync_batchnorm = convert


def test_selfcheck_passes_and_notices_unsynchronized_layers(ranks):
    ranks.run(check_selfcheck)


def test_a_job_s_lines_name_its_phases():
    lines = ["plan: train", "ranking channels: 0/9", "step 1/4  loss 2", "step 4/4  loss 1"]
    phases = [None, "ranking channels", "steps", "after the last step"]
    assert list(map(compare_release.phase_after, lines)) == phases


def test_the_comparison_of_recipes_judges_the_saved_files(tmp_path):
    settings = ["task.images=4", "task.steps=20", "verifier=fashion", "precision=fp32"]
    result = launch("benchmarks/compare_recipes.py", "runs", *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name, row in zip(("default", "deepinversion"), result.stdout.splitlines()[2:], strict=True):
        assert f"| {summary(tmp_path / 'runs' / name)['verifier_accuracy']:.1f}% |" in row


def test_every_panel_of_the_dashboard_names_a_metric_that_a_run_logs(tmp_path, monkeypatch):
    pytest.importorskip("wandb_workspaces")
    from scripts.dashboard import workspace

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train(tmp_path, *SMALL, "controls=true", "wandb.mode=offline", report=True)
    records = wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    logged = {item.key or item.nested_key[0] for one in records for item in one.history.item}
    panels = [panel for section in workspace("a", "b").sections for panel in section.panels]
    for panel in panels:
        names = [k for key in ("y", "metrics", "media_keys") for k in getattr(panel, key, [])]
        if pattern := getattr(panel, "metric_regex", None):
            names += [name for name in logged if re.search(pattern, name)]
        assert names and logged >= set(names), panel
    assert len(panels) == 12


SLURM = {
    "srun": """trap 'sleep 0.3; echo saved >>calls; exit 143' TERM; echo $$ >pid; echo "$@" >>calls
        while [ -e hold ]; do sleep 0.05; done; exit 7""",
    "scancel": "kill -TERM $(cat pid)",
    "scontrol": """if [ "$1" = show ]; then echo node1; echo node2; else echo "$@" >>calls; fi""",
}


@pytest.mark.parametrize("runs_out", [False, True])
def test_the_slurm_script_requeues_once_the_job_has_saved(tmp_path, runs_out):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "5", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    if runs_out:
        (tmp_path / "hold").touch()
    script = subprocess.Popen(
        ["bash", ROOT / "scripts/slurm.sbatch", "seed=1"], cwd=tmp_path, env=env
    )
    if runs_out:
        while not (tmp_path / "calls").exists() and script.poll() is None:
            time.sleep(0.05)
        script.send_signal(signal.SIGUSR1)
    assert script.wait(60) == (0 if runs_out else 7)
    step, *later = (tmp_path / "calls").read_text().splitlines()
    assert "--rdzv-endpoint=node1:20005" in step
    assert step.endswith("-m deepinv output_dir=outputs/slurm-5 seed=1")
    assert later == (["saved", "requeue 5"] if runs_out else [])


def halves(output):
    return (
        torch.tensor([[0.5, 0, 1, 1], [0, 0, 0.5, 1.0]]),
        torch.tensor([0.9, 0.8]),
        torch.zeros(2),
    )


def test_the_example_metric_is_the_average_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTIONS", f"{__name__}:halves")
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    Image.new("L", (9, 9)).save(tmp_path / "images" / "a.png")
    (tmp_path / "labels" / "a.txt").write_text("0 0.25 0.5 0.5 1\n1 0.75 0.5 0.5 1\n")
    assert detection_ap.ap50(torch.nn.Identity(), tmp_path) == pytest.approx((50 + 0) / 2)
