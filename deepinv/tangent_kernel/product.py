"""``deepinv.ntk_vector_product``: the kernel times a vector, in the memory of one chunk."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from deepinv.core.channels import accumulation_dtype, upcast
from deepinv.derivatives.dual import Transform
from deepinv.derivatives.samples import (
    PerSample,
    agree,
    check_batch,
    checked_chunk_size,
    noise_like,
    per_sample,
)
from deepinv.distributed.collectives import all_reduce_sum, gather_shards
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.tangent_kernel.rows import counted_parameters, parameters_in_graph, sample_gradients


def _chunks(x: Tensor, size: int, group: Group) -> Iterator[Tensor]:
    own = x[group.shard(len(x))]
    return (own[start : start + size] for start in range(0, len(own), size))


def _flat(gradients: Sequence[Tensor]) -> Tensor:
    return torch.cat([upcast(one.to_dense()).flatten() for one in gradients])


def _pulled(function: PerSample, x: Tensor, vector: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    output = function(x)[1]
    if not parameters_in_graph(output, parameters):
        return _flat([torch.zeros_like(weight) for weight in parameters])
    return _flat(torch.autograd.grad(output, parameters, vector.to(output), materialize_grads=True))


def _pushed(
    function: PerSample, x: Tensor, direction: Tensor, parameters: Sequence[Tensor]
) -> Tensor | None:
    parts = direction.split([weight.numel() for weight in parameters])
    names = {id(weight): name for name, weight in function.model.named_parameters()}
    pairs = zip(parameters, parts, strict=True)
    return function.slopes(x, {names[id(one)]: part.view(one.shape) for one, part in pairs})


def _works(function: PerSample, x: Tensor, direction: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Some operators give forward mode zeros, so it is compared with a backward pass."""
    if (slopes := _pushed(function, x, direction, parameters)) is None:
        return False
    weights = noise_like(slopes).abs().copysign(slopes)  # nothing cancels in the sum
    expected = (_pulled(function, x, weights, parameters) * direction).sum()
    return agree((weights * slopes).sum(), expected.to(slopes))


def ntk_vector_product(
    model: Callable[..., Any],
    x1: Tensor,
    vector: Tensor,
    x2: Tensor | None = None,
    *,
    transform: Transform | None = None,
    chunk_size: int | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
) -> Tensor:
    """``einsum("nmab,mb->na", ntk(model, x1, x2), vector)``, without forming the kernel.

    It costs a backward pass over ``x2`` and a forward-mode pass over ``x1``, each sharded over
    the ranks. Every rank must call this with the same arguments, and gets the whole result.
    ``vector`` has the values of an output for each sample of ``x2``, flat or not, and the result
    has the same trailing shape. The other arguments are those of ``ntk``.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> ntk_vector_product(model, torch.tensor([[1.0, 0.0], [1.0, 2.0]]), torch.ones(2))
        tensor([2., 6.])
    """
    x2 = x1 if x2 is None else x2
    for name, batch in (("x1", x1), ("x2", x2), ("vector", vector)):
        check_batch(batch, name)
    size, group = checked_chunk_size(chunk_size, x1), Group.of(process_group, sync)
    with per_sample(model, transform, x1) as function:
        parameters, outputs = counted_parameters(function.model), function.shape.numel()
        if (len(vector), vector.shape[1:].numel()) != (len(x2), outputs):
            raise ValueError(
                f"the vector has shape {tuple(vector.shape)}, but there are {len(x2)} samples "
                f"with {outputs} output(s) each"
            )
        direction = _flat([torch.zeros_like(weight) for weight in parameters])
        rows = vector.detach().reshape(len(x2), outputs).clone()
        for x, some in zip(_chunks(x2, size, group), _chunks(rows, size, group), strict=True):
            direction += _pulled(function, x, some, parameters)
        all_reduce_sum(direction, group)

        parts, forward = [x1.new_zeros(0, outputs, dtype=accumulation_dtype(function.dtype))], True
        for x in _chunks(x1, size, group):
            slopes = None
            if forward and (len(parts) > 1 or _works(function, x[:2], direction, parameters)):
                slopes = _pushed(function, x, direction, parameters)
            if slopes is None:
                forward, slopes = False, parts[0].new_zeros(len(x), outputs)
                for i, j, gradients in sample_gradients(function, x, range(outputs), parameters):
                    slopes[i, j] = (_flat(gradients) * direction).sum()
            parts.append(slopes.to(parts[0]))
        return gather_shards(torch.cat(parts), len(x1), group).view(len(x1), *vector.shape[1:])
