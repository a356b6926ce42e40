"""``deepinv.jacobian``: each sample's Jacobian, without ``vmap``.

Samples are independent, so one pass gives a row, or a column, of every sample's Jacobian. A chunk
that has room to spare is filled with copies of its samples, each of which works on another row.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from deepinv.derivatives.jvp import Transform
from deepinv.derivatives.samples import (
    PerSample,
    agree,
    check_batch,
    checked_chunk_size,
    noise_like,
    per_sample,
)


def _copies(x: Tensor, lines: int, chunk_size: int) -> Tensor:
    return torch.cat([x] * min(lines, chunk_size // len(x)))


def _units(like: Tensor, samples: int) -> Iterator[tuple[slice, Tensor]]:
    """Some lines of the Jacobian, and a batch ``like`` that has a unit vector for each copy."""
    copies, size = len(like) // samples, like.shape[1:].numel()
    for start in range(0, size, copies):
        units = like.new_zeros(copies, samples, size)
        units.diagonal(start, 0, 2).fill_(1)
        yield slice(start, start + copies), units.view(like.shape)


def _fill(lines: Tensor, values: Tensor) -> None:
    """From the copies' results to (samples, lines, values). The last pass may have spare copies."""
    samples, count, size = lines.shape
    lines.copy_(values.reshape(-1, samples, size)[:count].transpose(0, 1))


def _pulled(leaf: Tensor, output: Tensor, vectors: Tensor) -> Tensor:
    gradient = None
    if output.requires_grad:
        (gradient,) = torch.autograd.grad(output, leaf, vectors, True, allow_unused=True)
    if gradient is None:
        raise RuntimeError(
            "no gradient reached the input: the model or the transform detaches it or leaves "
            "PyTorch. Wrap an outside kernel in deepinv.opaque"
        )
    return gradient


def _by_rows(function: PerSample, x: Tensor, result: Tensor, chunk_size: int) -> None:
    leaf, output = function(_copies(x, result.shape[1], chunk_size))
    for rows, units in _units(output, len(x)):
        _fill(result[:, rows], _pulled(leaf, output, units))


def _by_columns(function: PerSample, x: Tensor, result: Tensor, chunk_size: int) -> bool:
    """Whether forward mode worked. Some operators give it zeros, so one backward pass checks it."""
    batch = _copies(x, result.shape[2], chunk_size)
    for columns, units in _units(batch, len(x)):
        if (slopes := function.slopes(batch, units)) is None:
            return False
        _fill(result.mT[:, columns], slopes)
    leaf, output = function(x)
    weights = noise_like(output)
    expected = _pulled(leaf, output, weights).reshape(len(x), -1)
    return agree((weights[:, :, None] * result).sum(1).to(expected), expected)


def jacobian(
    model: Callable[..., Any],
    x: Tensor,
    *,
    transform: Transform | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Each sample's derivative of its output by its input, shaped ``(batch, *output, *input)``.

    It takes forward mode if a sample has fewer values than its output, and otherwise reverse mode.
    It never communicates, leaves gradients, buffers and the random state as they were, and returns
    a detached tensor. A model that couples its samples, as BatchNorm does in train mode, or that
    draws random numbers, is an error.

    Args:
        model: A module, plain or wrapped, or a function of a batch.
        x: The batch.
        transform: As in ``jvp``.
        chunk_size: The most samples in one pass. By default it follows from their size.

    Example:
        >>> jacobian(torch.square, torch.tensor([[1.0, 2.0]]))
        tensor([[[2., 0.],
                 [0., 4.]]])
    """
    check_batch(x, "x")
    if not x.is_floating_point():
        raise ValueError(f"x has dtype {x.dtype}, so nothing can be differentiated by it")
    chunk_size = checked_chunk_size(chunk_size, x)
    with per_sample(model, transform, x) as function:
        outputs, inputs = function.shape.numel(), x.shape[1:].numel()
        result, forward = x.new_empty(len(x), outputs, inputs), inputs < outputs
        for start in range(0, len(x), chunk_size):
            chunk = x[start : start + chunk_size].detach(), result[start : start + chunk_size]
            forward = forward and _by_columns(function, *chunk, chunk_size)
            if not forward:
                _by_rows(function, *chunk, chunk_size)
    return result.view(len(x), *function.shape, *x.shape[1:])
