"""When checkpoints are written, on a clock that the test winds."""

from types import SimpleNamespace
from unittest import mock

import pytest

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.jobs.record import JobRecord, Steps
from deepinv.runs import checkpoint_manager
from deepinv.runs.checkpoint_files import CheckpointFiles
from tests.commands import cpu_context
from tests.ranks import Collectives


def saved_steps(folder, every, steps, step_time, save_time, group=None):
    clock, saved = SimpleNamespace(now=0.0), []
    clock.monotonic = lambda: clock.now

    def write(*_):
        saved.append(step)
        clock.now += save_time

    with (
        mock.patch.object(checkpoint_manager, "time", clock),
        mock.patch.object(CheckpointFiles, "write", write),
        mock.patch.object(checkpoint_manager, "flush_metrics"),
    ):
        manager = checkpoint_manager.CheckpointManager(folder, every)
        manager.open(JobRecord(None, cpu_context(group=group)))
        for step in range(1, steps + 1):
            clock.now += step_time
            manager.on_safe_point(Steps(step, 1), force=False)
    return saved


@pytest.mark.parametrize("save_time", [0.5, 2, 5])
def test_costly_saves_take_under_two_percent(save_time, tmp_path):
    saved = saved_steps(tmp_path, "auto", 10_000, 0.06, save_time)
    assert 2 <= len(saved) < 0.02 * 10_000 * 0.06 / save_time


def test_cheap_saves_and_those_that_were_asked_for_are_all_made(tmp_path):
    assert saved_steps(tmp_path, "auto", 300, 0.1, 0.01) == [100, 200, 300]
    assert saved_steps(tmp_path, 2, 6, 0.01, 60) == [2, 4, 6]
    assert saved_steps(tmp_path, "auto", 9, 100, 1) == [4, 8]


def check_ranks_agree(folder):
    group = Group.of()
    saved = saved_steps(folder, "auto", 300, 0.01 * 100**group.rank, 1.5, group)
    assert all_gather_objects(saved, group)[0] == [100]


def test_ranks_with_other_clocks_agree(ranks, tmp_path):
    ranks.run(check_ranks_agree, tmp_path)


def check_polls(folder):
    with Collectives() as collectives:
        saved_steps(folder, 10**6, 1000, 0.01, 1, Group.of())
    assert collectives.count < 100


def test_the_ranks_ask_each_other_only_every_few_short_steps(ranks, tmp_path):
    ranks.run(check_polls, tmp_path)
