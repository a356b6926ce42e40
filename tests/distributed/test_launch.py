"""Ranks wait for one that is at work, and not for one that is lost."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from deepinv.distributed.launch import World, fresh_store
from deepinv.errors import UserError

SECONDS = 1.5


def impatient_world():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=SECONDS))
    return World.of(group, True, torch.device("cpu"))


def check_waiting():
    world, threads = impatient_world(), threading.active_count()
    with pytest.raises(UserError, match="at long last"), world.sync_errors():
        time.sleep([1.5 * SECONDS, SECONDS / 2, 0][world.group.rank])
        if world.is_main:
            raise UserError("at long last")
    world.barrier()
    assert threading.active_count() == threads


def test_work_on_one_rank_may_outlast_the_groups_timeout(ranks):
    ranks.run(check_waiting)


def check_lost_rank():
    world = impatient_world()
    if not world.is_main:
        with pytest.raises(RuntimeError), world.sync_errors():
            pass
    dist.barrier()


def test_a_rank_that_never_answers_still_ends_the_wait(ranks):
    ranks.run(check_lost_rank)


def test_a_restart_sees_nothing_of_the_start_before():
    store = dist.HashStore()

    def arrive(rank, seen):
        time.sleep(0.1 * rank)
        seen.append(fresh_store(store, rank, 3).add("ranks", 1))

    for _ in range(2):
        seen = []
        threads = [threading.Thread(target=arrive, args=(rank, seen)) for rank in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert sorted(seen) == [1, 2, 3]
