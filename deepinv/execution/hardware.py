"""The name of the processor that a job runs on."""

import platform
import re
from pathlib import Path

import torch


def processor_name(device: torch.device) -> str:
    """The CPU's, and that of the GPU if ``device`` is one."""
    table = Path("/proc/cpuinfo")
    found = re.findall(r"model name\s*: (.*)", table.read_text()) if table.exists() else []
    name = found[0] if found else platform.processor() or platform.machine()
    return f"{name} with {torch.cuda.get_device_name(device)}" if device.type == "cuda" else name
