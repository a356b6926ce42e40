"""Time and peak memory of functions that take turns, so that all meet the same machine."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch


class Cost(NamedTuple):
    """The median time, half the range between its quartiles, and bytes above the level before."""

    seconds: float
    spread: float
    peak: int

    def __str__(self) -> str:
        digits = int(self.seconds < 0.1)
        times = (f"{1000 * value:,.{digits}f}" for value in (self.seconds, self.spread))
        return f"{' ± '.join(times)} | {self.peak / 1e6:,.0f}"


def _resident(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def _peak(function: Callable[[], object], device: torch.device) -> int:
    """On the CPU this is resident memory, and needs Linux with glibc."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    function()
    return _resident("VmHWM") - before


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - started


def interleaved(
    functions: Mapping[str, Callable[[], object]], rounds: int, device: torch.device
) -> dict[str, Cost]:
    """Each is warmed up, measured for memory, and then timed once in each round."""
    for function in functions.values():
        function()
    peaks = {name: _peak(function, device) for name, function in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(max(2, rounds)):
        for name, function in functions.items():
            times[name].append(_seconds(function, device))
    quartiles = {k: statistics.quantiles(v, n=4, method="inclusive") for k, v in times.items()}
    return {k: Cost(mid, (high - low) / 2, peaks[k]) for k, (low, mid, high) in quartiles.items()}
