"""The number formats of a job, and true float32 for checks that compare two computations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepinv.execution.global_modes import SharedMode
from deepinv.torch_internals import cpu_has_bf16

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_PINNED = 2**27  # bytes. PyTorch keeps page-locked blocks for as long as the process lives


def fastest_format(device: torch.device) -> str:
    """bf16 where the hardware computes in it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    is_native = torch.backends.mkldnn.is_available() and cpu_has_bf16()
    return "bf16" if device.type == "cpu" and is_native else "fp32"


def to_device(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """``x`` on ``device``. A copy from the host does not wait for the device's queue to empty."""
    if x.is_cpu and device.type == "cuda" and x.nbytes <= _MOST_PINNED:
        x = torch.empty_like(x, pin_memory=True).copy_(x)  # from pageable memory, it may wait
    return x.to(device, dtype or x.dtype, non_blocking=x.is_cpu)


@dataclass(frozen=True)
class Precision:
    """A job's number format and device.

    ``name`` is fp64, fp32, bf16 or fp16. The last two autocast around float32 weights.
    """

    name: str
    device: torch.device

    @classmethod
    def resolve(cls, name: str, device: torch.device, *, allow_half: bool) -> "Precision":
        """``auto`` is fp32, or with ``allow_half`` the fastest format of the hardware."""
        automatic = fastest_format(device) if allow_half else "fp32"
        return cls(automatic if name == "auto" else name, device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.name == "fp64" else torch.float32

    @property
    def half(self) -> torch.dtype | None:
        return _HALF.get(self.name)

    def without_autocast(self) -> "Precision":
        return self if self.half is None else Precision("fp32", self.device)

    def place(self, x: Tensor) -> Tensor:
        return to_device(x, self.device, self.dtype)

    def from_uint8(self, images: Tensor) -> Tensor:
        """Stored images as models take them: placed, and in [0, 1]."""
        return self.place(images) / 255

    def autocast(self) -> torch.autocast:
        # Cached casts made under no_grad would cut a later pass off from the weights.
        half = self.half
        return torch.autocast(self.device.type, half, half is not None, cache_enabled=False)


def _operators() -> list[Any]:
    """The holders of PyTorch's newer flag, ``fp32_precision``."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]


def _restore(operator: Any, precision: str) -> None:
    operator.fp32_precision = "none"  # a value that was inherited goes on being inherited
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Sets the older flags too, since reading one raises when the newer ones contradict it."""
    tf32 = torch.backends.cudnn, "allow_tf32"
    older: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        (partial(getattr, *tf32), partial(setattr, *tf32), False),
    ]
    with ExitStack() as stack:
        for operator in _operators():
            stack.callback(_restore, operator, operator.fp32_precision)
        for read, write, exact in older:
            with suppress(RuntimeError):  # the caller uses the newer flags alone
                stack.callback(write, read())
                write(exact)
        for operator in _operators():
            operator.fp32_precision = "ieee"
        yield


no_tf32 = SharedMode(_without_tf32)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """No TF32 and no autocast, with every flag put back afterwards. Also a decorator.

    By default cuDNN convolves float32 with a mantissa of 10 bits, whose noise would fail a tight
    comparison. The TF32 flags belong to the process, so other threads are exact meanwhile too.
    """
    with ExitStack() as stack:
        stack.enter_context(no_tf32.hold())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.callback(torch.set_autocast_enabled, kind, True)
                torch.set_autocast_enabled(kind, False)
        yield
