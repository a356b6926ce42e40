"""True float32 arithmetic, for checks that compare two ways to compute one result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from deepinv.execution.global_modes import SharedMode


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
