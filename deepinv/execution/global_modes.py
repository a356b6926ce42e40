"""PyTorch's modes: forward mode, compilation and checkpointing, also across threads."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deepinv.torch_internals import (
    has_saved_tensor_hooks,
    in_dual_level,
    in_func_transform,
    is_compiler_loaded,
    load_forward_rules,
    tensor_version,
)


class SharedMode:
    """A context that the first thread to arrive enters and the last one to leave exits."""

    def __init__(self, factory: Callable[[], AbstractContextManager[Any]]) -> None:
        self._factory = factory
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self.holders: list[int] = []

    @contextmanager
    def hold(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            if not self.holders:
                self._stack.enter_context(self._factory())
            self.holders.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self.holders.remove(thread)
                if not self.holders:
                    self._stack.close()

    def held_here(self) -> bool:
        return threading.get_ident() in self.holders


@cache
def _load_forward_rules() -> None:
    """PyTorch loads these at the first dual tensor, and warns about its own use of TorchScript."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.script")
        load_forward_rules()


def _open_level() -> AbstractContextManager[Any]:
    _load_forward_rules()
    return nullcontext() if in_dual_level() else forward_ad.dual_level()


def _force_eager() -> AbstractContextManager[Any]:
    # Nothing can be compiled before Dynamo is imported, and importing it takes seconds.
    if not is_compiler_loaded():
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


# Closing a forward-mode level erases the tangents of every thread.
dual_level = SharedMode(_open_level)

# Compiled code skips hooks that were added after it was traced, and drops tangents.
eager = SharedMode(_force_eager)


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether a ``torch.func`` transform is running, or one of the tensors has a tangent."""
    return in_func_transform() or any(
        forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if tensor is not None
    )


def needs_primitives(*tensors: Tensor | None) -> bool:
    """Whether the backward pass that is running on these tensors is itself differentiated."""
    return torch.is_grad_enabled() or is_transformed(*tensors)


def without_stale_tangent(x: Tensor) -> Tensor:
    """Drop a tangent left from this thread's finished jvp, which another thread keeps alive."""
    if dual_level.holders and not dual_level.held_here():
        return forward_ad.unpack_dual(x, level=0).primal
    return x


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    # PyTorch skips its own check for in-place writes under saved-tensor hooks.
    tensor, version = packed
    if tensor_version(tensor) != version:
        raise RuntimeError(
            "a tensor needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def outside_checkpoints() -> AbstractContextManager[Any]:
    """For operations that a checkpoint would not repeat when it recomputes its segment."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.detach(), tensor_version(x)), _unpack
    )
