"""Call an outside kernel on plain tensors, and check what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepinv.torch_internals import is_batched, pytree

_VALUES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Kernel:
    """The arguments of ``opaque``."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    jvp: Callable[..., Any] | None
    residuals: bool
    batched_backward: bool


class _Run(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    saved: list[Any]


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _plain(x: Tensor) -> Tensor:
    if is_batched(x):
        raise RuntimeError(
            "an opaque kernel cannot take vectorize=True or is_grads_batched=True. Use torch.func"
        )
    return x.detach().contiguous()


def _kept(answer: Any, shape: Sequence[int] | None, what: str) -> Tensor:
    """A copy, because a kernel may answer in the same buffer every time."""
    if not isinstance(answer, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(answer).__name__}")
    if shape is not None and answer.shape != tuple(shape):
        raise ValueError(f"{what} has shape {tuple(answer.shape)}, and must have {tuple(shape)}")
    return answer.detach().clone()


class Call:
    """One call of the wrapped function, which under ``vmap`` is many runs of the kernel.

    It keeps the plain inputs and each run's residuals, so those may be anything, of any size.
    """

    def __init__(self, kernel: Kernel, inputs: Sequence[Any]) -> None:
        self._kernel = kernel
        self._values = {i: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}
        self.count = len(inputs) - len(self._values)
        self._runs: list[_Run] = []
        if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(self._values)):
            raise TypeError("pass each tensor to an opaque kernel as an argument of its own")
        if any(isinstance(x, Tensor) and x.is_complex() for x in inputs):
            raise TypeError("an opaque kernel cannot take complex tensors. Use view_as_real")

    def _inputs(self, tensors: Sequence[Tensor]) -> list[Any]:
        inputs: list[Any] = [_plain(x) for x in tensors]
        for index, value in self._values.items():
            inputs.insert(index, value)
        return inputs

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, int]:
        """The output, and the number of this run."""
        answer = self._kernel.forward(*self._inputs(tensors))
        if isinstance(answer, tuple | list) != self._kernel.residuals:
            raise TypeError("forward must return a tensor, or with residuals=True (output, *saved)")
        output, *saved = answer if self._kernel.residuals else [answer]
        output = _kept(output, None, "the output of forward")
        saved = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), saved)
        saved = pytree.tree_map_only(np.ndarray, np.copy, saved)
        self._runs.append(_Run(output.shape, output.dtype, output.device, saved))
        return output, len(self._runs) - 1

    def _gradients(self, grad: Tensor, inputs: list[Any], run: _Run) -> list[Tensor]:
        answer = self._kernel.backward(_plain(grad), *inputs, *run.saved)
        answer = [answer] if isinstance(answer, Tensor) else answer
        if not isinstance(answer, tuple | list) or len(answer) != len(inputs):
            raise TypeError(f"backward must return a gradient or None for {len(inputs)} input(s)")
        rows, gradients = grad.shape[: grad.ndim - len(run.shape)], []
        for index, (x, one) in enumerate(zip(inputs, answer, strict=True)):
            if is_differentiable(x):
                one = x.new_zeros(rows + x.shape) if one is None else one
                gradients.append(_kept(one, rows + x.shape, f"the gradient of input {index}").to(x))
        return gradients

    def pull(
        self, ticket: int, tensors: Sequence[Tensor], vectors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """From rows of output gradients, the rows of each differentiable input's gradient."""
        (grads,), inputs, run = vectors, self._inputs(tensors), self._runs[ticket]
        if self._kernel.batched_backward:
            return tuple(self._gradients(grads, inputs, run))
        rows = [self._gradients(grad, inputs, run) for grad in grads]
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    def push(
        self, ticket: int, tensors: Sequence[Tensor], vectors: Sequence[Tensor]
    ) -> tuple[Tensor]:
        """From rows of each differentiable input's tangent, the rows of the output's."""
        inputs, run, rule = self._inputs(tensors), self._runs[ticket], self._kernel.jvp
        if rule is None:
            return (self._push_by_backward(ticket, tensors, vectors),)
        rows = []
        for row in map(iter, zip(*vectors, strict=True)):
            tangents = tuple(_plain(next(row)) if is_differentiable(x) else None for x in inputs)
            rows.append(_kept(rule(tangents, *inputs, *run.saved), run.shape, "the result of jvp"))
        return (torch.stack(rows).to(run.dtype),)

    def _push_by_backward(
        self, ticket: int, tensors: Sequence[Tensor], vectors: Sequence[Tensor]
    ) -> Tensor:
        run, count = self._runs[ticket], len(vectors[0])
        size = run.shape.numel()
        result = torch.zeros(count, size, dtype=run.dtype, device=run.device)
        step = max(1, _VALUES_AT_ONCE // max(1, size, sum(x.numel() for x in tensors)))
        for start in range(0, size, step):
            units = result.new_zeros(min(step, size - start), size)
            units.diagonal(start).fill_(1)
            rows = self.pull(ticket, tensors, [units.view(-1, *run.shape)])
            with torch.autocast(run.device.type, enabled=False):
                for vector, row in zip(vectors, rows, strict=True):
                    product = vector.reshape(count, -1) @ row.reshape(len(units), -1).T
                    result[:, start : start + step] += product.to(result)
        return result.view(count, *run.shape)
