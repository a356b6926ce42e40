"""What one image costs a model, and the processor on which that was measured."""

import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from deepinv.modules.outputs import Output, tensors_of


@torch.no_grad()
def count_macs(model: nn.Module, images: Tensor) -> int:
    """The multiply-accumulates of convolutions and matrix products, for each image."""
    # The counter cannot see into fused attention. Any function mode turns its fast path off.
    unfused = sdpa_kernel(SDPBackend.MATH)
    with BaseTorchFunctionMode(), unfused, FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops() // (2 * len(images))


@torch.no_grad()
def latencies(
    models: Sequence[Callable[[Tensor], Output]], image: Tensor, turns: int = 101
) -> list[float]:
    """Each model's milliseconds for ``image``, in the fastest of its runs.

    The models take turns, so all meet one load. Other work can only slow a run, so on a busy
    machine a median would measure the machine. A long run never escapes that work, so on the CPU
    it counts for at most its processor time, which Windows measures too coarsely.
    """
    times: list[list[float]] = [[] for _ in models]
    clocks = [time.perf_counter, *[time.process_time] * (image.is_cpu and os.name != "nt")]
    for turn in range(turns):
        if turn >= 5 and sum(map(sum, times)) > (2_000 if turn >= 31 else 10_000):
            break
        for model, own in zip(models, times, strict=True):
            started = [clock() for clock in clocks]
            tensors_of(model(image))[0].cpu()
            own.append(1000 * min(clock() - at for clock, at in zip(clocks, started, strict=True)))
    return [round(min(own), 3) for own in times]
