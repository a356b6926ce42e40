"""A rank's part of its machine: one GPU, and a share of the cores."""

import os
import platform
import re
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from deepinv.errors import UserError

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_ON_THE_CPU = "or set CUDA_VISIBLE_DEVICES= to run on the CPU"


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _check_driver(gpus: int) -> None:
    """The driver lists its GPUs even if it is too old for CUDA to start."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    cause = " ".join(str(caught[0].message).split()).partition(" Please ")[0] if caught else ""
    raise UserError(
        f"this machine has {gpus} GPU(s), but PyTorch for CUDA {torch.version.cuda} cannot use "
        f"them{f' ({cause})' if cause else ''}. Update the NVIDIA driver, install PyTorch for an "
        f"older CUDA, {_ON_THE_CPU}"
    )


def claim_device() -> torch.device:
    """This rank's GPU, which becomes the current one; the CPU if the machine has none."""
    if not (gpus := torch.cuda.device_count()):
        return torch.device("cpu")
    _check_driver(gpus)
    if (ranks := local_ranks()) > gpus:
        raise UserError(
            f"{ranks} ranks were started on a machine with {gpus} GPU(s). Pass "
            f"--nproc_per_node={gpus}, {_ON_THE_CPU}"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def _usable_cores() -> int:
    """The physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        limits.append(quota // period)
    return min(limits)


def claim_cores() -> None:
    """Replace torchrun's ``OMP_NUM_THREADS=1`` by this rank's share. The user's own value stands.

    ONNX Runtime and the decoding of images follow PyTorch's number of threads.
    """
    if local_ranks() == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(psutil.Error):
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            torch.set_num_threads(max(1, _usable_cores() // local_ranks()))


def processor_name(device: torch.device) -> str:
    """The CPU's, and that of the GPU if ``device`` is one."""
    table = Path("/proc/cpuinfo")
    found = re.findall(r"model name\s*: (.*)", table.read_text()) if table.exists() else []
    name = found[0] if found else platform.processor() or platform.machine()
    return f"{name} with {torch.cuda.get_device_name(device)}" if device.type == "cuda" else name
