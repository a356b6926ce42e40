"""The store of a launch."""

import time
from threading import Thread

import pytest
import torch.distributed as dist

from deepinv.distributed.abort_store import fresh_store


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def test_a_restart_sees_nothing_of_the_start_before():
    store = dist.HashStore()

    def arrive(rank, seen):
        time.sleep(0.1 * rank)
        seen.append(fresh_store(store, rank, 3).add("ranks", 1))

    for _ in range(2):
        seen = []
        threads = [Thread(target=arrive, args=(rank, seen)) for rank in range(3)]
        for action in (Thread.start, Thread.join):
            list(map(action, threads))
        assert sorted(seen) == [1, 2, 3]
