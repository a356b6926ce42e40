"""A rank takes its GPU and its share of the cores, or says why it cannot."""

import os
import warnings
from unittest import mock

import psutil
import pytest
import torch

from deepinv.distributed import machine
from deepinv.errors import UserError
from scripts import selfcheck


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        text = "CUDA initialization: The NVIDIA driver on your system is too old. Please update it"
        warnings.warn(text, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)


def test_gpus_that_cannot_start_stop_a_job_and_the_self_check(old_driver, refused):
    refused(r"has 8 GPU.*cannot use them.*too old\.\).*CUDA_VISIBLE_DEVICES=", "task=invert")
    with pytest.raises(UserError, match="too old"):
        selfcheck.main()


@pytest.mark.parametrize(
    ("launcher", "affinity", "quota", "threads"),
    [
        ({}, 128, "max 100000", 16),
        ({}, 24, "max 100000", 6),
        ({}, 128, "800000 100000", 2),
        ({}, 2, "max 100000", 1),
        ({"OMP_NUM_THREADS": "1"}, 128, "max 100000", 1),
    ],
)
def test_four_ranks_share_64_cores(launcher, affinity, quota, threads, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: launcher)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="4"):
        machine.claim_cores()
    assert torch.get_num_threads() == threads
