"""What one image costs a model, and the processor on which that was measured."""

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output, tensors_of

if TYPE_CHECKING:  # it loads ONNX Runtime
    from deepinv.models.onnx.graphs import ModelGraph

File = TypeVar("File")

_THREADS = 1  # for a reported latency, which then does not depend on how the job was launched
_BUDGETS_MS = {5: 10_000, 31: 2_000}  # after so many turns, timing stops if it has taken so long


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
    clocks = [time.perf_counter]
    if image.is_cpu and os.name != "nt":
        clocks.append(time.process_time)
    for turn in range(turns):
        spent = sum(map(sum, times))
        if any(turn >= enough and spent > budget for enough, budget in _BUDGETS_MS.items()):
            break
        for model, model_times in zip(models, times, strict=True):
            starts = [clock() for clock in clocks]
            for output in tensors_of(model(image))[:1]:
                output.cpu()  # which waits for a GPU
            seconds = min(clock() - start for clock, start in zip(clocks, starts, strict=True))
            model_times.append(1000 * seconds)
    return [round(min(model_times), 3) for model_times in times]


def module_latencies(models: Sequence[nn.Module], image: Tensor) -> list[float]:
    """The ``latencies`` to report for PyTorch modules."""
    threads = torch.get_num_threads()
    torch.set_num_threads(_THREADS)
    try:
        return latencies(models, image)
    finally:
        torch.set_num_threads(threads)


class FedFile(NamedTuple):
    """An ONNX file's ``content``, and the values of its ``inputs`` for one image."""

    content: bytes
    inputs: dict[str, Any]

    @classmethod
    def of(cls, content: bytes, source: "ModelGraph", images: Tensor) -> "FedFile":
        """``source`` says how the file takes the first of the ``images``."""
        return cls(content, source.example_inputs(images))

    def example_run(self, threads: int) -> Callable[[], Any]:
        """A function that runs the file on its ``inputs``."""
        from deepinv.models.onnx.runtime import open_session  # it loads ONNX Runtime

        session = open_session(self.content, threads=threads)
        return lambda: session.run(None, self.inputs)


def file_latencies(
    files: Sequence[File], example_run: Callable[[File, int], Callable[[], Any]]
) -> list[float]:
    """The ``latencies`` to report for files, which ``example_run`` opens with so many threads."""

    def run_of(file: File) -> Callable[[Tensor], Any]:
        run = example_run(file, _THREADS)
        return lambda _: run()

    return latencies([run_of(file) for file in files], torch.empty(0))


def activation_bytes(model: ImageModel) -> int:
    """The memory that one image's pass keeps for the backward pass, without autocast."""
    saved: dict[int, int] = {}  # the size of each storage, by its address

    def pack(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    image = model.mean.new_zeros(1, *model.input_size).requires_grad_()
    with frozen(model), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        output = model(image)  # noqa: F841  # while it lives, no address is used twice
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.tensors()}
    return sum(size for address, size in saved.items() if address not in weights)
