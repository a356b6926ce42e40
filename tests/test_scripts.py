"""The example loop and the self-check."""

import contextlib
import io
import json

import torch
import torch.distributed as dist

from scripts import own_loop, selfcheck
from tests.jobs import launch, summary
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


def test_the_comparison_of_recipes_judges_the_saved_files(tmp_path):
    settings = ["task.images=4", "task.steps=20", "verifier=fashion", "precision=fp32"]
    result = launch("scripts/compare_recipes.py", "runs", *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name, row in zip(("default", "deepinversion"), result.stdout.splitlines()[2:], strict=True):
        assert f"| {summary(tmp_path / 'runs' / name)['verifier_accuracy']:.1f}% |" in row
