"""Time and peak memory of functions that take turns, so that all meet the same machine."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

Key = TypeVar("Key")
Gauge = Callable[[Callable[[], object], torch.device], float]
Maker = Callable[[ExitStack], Callable[[], object]]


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


def peak_memory(function: Callable[[], object], device: torch.device) -> int:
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


def _in_turns(
    ask: Callable[[Key, Gauge], Any], names: Collection[Key], rounds: int
) -> dict[Key, Cost]:
    for name in names:
        ask(name, _seconds)
    peaks = {name: ask(name, peak_memory) for name in names}
    times: dict[Key, list[float]] = {name: [] for name in names}
    for _ in range(max(2, rounds)):
        for name in names:
            times[name].append(ask(name, _seconds))
    quartiles = {k: statistics.quantiles(v, n=4, method="inclusive") for k, v in times.items()}
    return {k: Cost(mid, (high - low) / 2, peaks[k]) for k, (low, mid, high) in quartiles.items()}


def interleaved(
    functions: Mapping[Key, Callable[[], object]], rounds: int, device: torch.device
) -> dict[Key, Cost]:
    """Each is warmed up, measured for memory, and then timed once in each round."""
    return _in_turns(lambda name, gauge: gauge(functions[name], device), functions, rounds)


_prepared: list[Any] = []  # in a worker: its function, and what must stay open around it


def _prepare(maker: Maker) -> None:
    stack = ExitStack()
    _prepared.extend((maker(stack), stack))


def _measure(gauge: Gauge, device: torch.device) -> float:
    return gauge(_prepared[0], device)


def worker(maker: Maker) -> ProcessPoolExecutor:
    """A new process, which makes one function and keeps it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (maker,))


def interleaved_apart(
    makers: Mapping[Key, Maker], rounds: int, device: torch.device
) -> dict[Key, Cost]:
    """As ``interleaved``, with a process for each, so that none inherits another's heap."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(worker(maker)) for name, maker in makers.items()}
        return _in_turns(
            lambda name, gauge: workers[name].submit(_measure, gauge, device).result(),
            makers,
            rounds,
        )
