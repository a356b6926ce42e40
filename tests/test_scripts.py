"""The example loop and the self-check."""

import contextlib
import io
import json

import torch
import torch.distributed as dist

from scripts import own_loop, selfcheck
from tests.jobs import launch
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
