"""glibc keeps a large block only while a job on the CPU runs."""

import ctypes
import os
import platform
import subprocess
import sys

import pytest
import torch

from deepinv.execution.allocator import retain_freed_memory
from tests.commands import ROOT

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ),
    reason="needs glibc's allocator, with its default settings",
)
CPU, SIZE = torch.device("cpu"), 2**30


def is_returned_when_freed():
    """Whether a large block is mapped by itself, which glibc notes in the word before it."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.POINTER(ctypes.c_size_t)
    block = libc.malloc(ctypes.c_size_t(SIZE))
    is_mapped = bool(block[-1] & 2)
    libc.free(block)
    return is_mapped


def check_large_blocks():
    with retain_freed_memory(CPU):
        with retain_freed_memory(CPU):
            assert not is_returned_when_freed()
        assert not is_returned_when_freed()
    assert is_returned_when_freed()


def test_large_blocks_go_back_to_the_kernel_again_after_a_job():
    """In a new process: after a failed allocation, glibc uses an arena that maps large blocks."""
    code = f"import {__name__} as checks; checks.check_large_blocks()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_job_on_a_gpu_and_a_tuned_allocator_are_left_alone(monkeypatch):
    with retain_freed_memory(torch.device("cuda", 0)):
        assert is_returned_when_freed()
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    with retain_freed_memory(CPU):
        assert is_returned_when_freed()
