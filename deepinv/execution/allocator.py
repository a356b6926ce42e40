"""Let the C allocator keep the memory that a step frees, for the next step.

By default glibc hands large blocks back to the kernel, which must clear every page again when the
next step asks for it. For a large network on the CPU that can cost as much as the arithmetic.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil
import torch

from deepinv.execution.global_modes import SharedMode

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_resident = 0  # bytes, after the last release


@contextmanager
def _keeping() -> Iterator[None]:
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc cannot make its thresholds adapt again. These are the values that they end at.
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


_retaining = SharedMode(_keeping)


def release_freed_memory(growth: int = 0) -> None:
    """Hand back what is free, between two pieces of work whose blocks have other sizes.

    With ``growth``, only if the process has grown by so many bytes since the last time.
    """
    global _resident
    if growth and psutil.Process().memory_info().rss < _resident + growth:
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    _resident = psutil.Process().memory_info().rss


def retain_freed_memory(device: torch.device) -> AbstractContextManager[None]:
    """For work on ``device``. A GPU's tensors do not come from this allocator, so it is left be."""
    return _retaining.hold() if device.type == "cpu" else nullcontext()
