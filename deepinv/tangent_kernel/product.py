"""``deepinv.ntk_vector_product``: the kernel times a vector, in the memory of one chunk."""

from collections.abc import Callable, Iterator, Sequence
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
from deepinv.distributed.collectives import all_reduce_sum, gather_shards
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.modules.channels import accumulation_dtype, upcast
from deepinv.modules.outputs import graph_of
from deepinv.tangent_kernel.rows import counted_parameters, parameters_in_graph, sample_gradients


def _chunks(x: Tensor, size: int, group: Group) -> Iterator[Tensor]:
    own = x[group.shard(len(x))]
    return (own[start : start + size] for start in range(0, len(own), size))


def _laid_out(function: PerSample, x: Tensor) -> Tensor:
    fits = function.takes_channels_last and x.ndim == 4
    return x.contiguous(memory_format=torch.channels_last) if fits else x


def _dense(gradients: Sequence[Tensor]) -> list[Tensor]:
    return [upcast(one.to_dense()) for one in gradients]


def _dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    with torch.autocast(left[0].device.type, enabled=False):
        parts = [one.flatten() @ other.flatten() for one, other in zip(left, right, strict=True)]
    return torch.stack([part.to(parts[0].device) for part in parts]).sum()


def _pulled(
    function: PerSample, x: Tensor, vector: Tensor, parameters: Sequence[Tensor]
) -> list[Tensor]:
    output = function(_laid_out(function, x))[1]
    if not parameters_in_graph(output, parameters):
        return _dense([torch.zeros_like(weight) for weight in parameters])
    vector = vector.to(output)
    return _dense(torch.autograd.grad(output, parameters, vector, materialize_grads=True))


def _direction(
    function: PerSample, x: Tensor, vector: Tensor, size: int, group: Group
) -> list[Tensor]:
    """``J(x)^T vector`` over all ranks, with a tensor for each parameter."""
    parameters = counted_parameters(function.model)
    total: list[Tensor] = []
    for chunk in zip(_chunks(x, size, group), _chunks(vector, size, group), strict=True):
        parts = _pulled(function, *chunk, parameters)
        total = [old + new for old, new in zip(total, parts, strict=True)] if total else parts
    total = total or _dense([torch.zeros_like(weight) for weight in parameters])
    if group.size == 1:
        return total
    flat = torch.cat([part.flatten() for part in total])
    all_reduce_sum(flat, group)
    pieces = flat.split([part.numel() for part in total])
    return [piece.view(part.shape).to(part) for piece, part in zip(pieces, total, strict=True)]


def _from_one_graph(
    function: PerSample, x: Tensor, vector: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """``J^T vector``, and ``J`` times that from a backward pass through the backward pass.

    That spares a forward pass. Convolutions lose more than it gains, so they get None.
    """
    parameters, output = counted_parameters(function.model), function(_laid_out(function, x))[1]
    if not parameters_in_graph(output, parameters):
        return _dense([torch.zeros_like(weight) for weight in parameters]), None
    again = not any("Convolution" in node.name() for node in graph_of(output))
    vector = vector.to(output).detach().requires_grad_(again)
    parts = torch.autograd.grad(
        output, parameters, vector, create_graph=again, materialize_grads=True
    )
    direction = _dense([part.detach() for part in parts])
    moving = [x for x in parts if x.requires_grad]
    if again and moving:
        try:
            return direction, torch.autograd.grad(moving, vector, [x.detach() for x in moving])[0]
        except RuntimeError as error:  # not every operator has a second derivative
            if is_hardware_error(error):
                raise
    return direction, None


class _Pusher:
    """``J(x) direction``: by forward mode if that passes a check, and else by backward passes."""

    def __init__(self, function: PerSample, direction: list[Tensor]) -> None:
        self._function, self._direction = function, direction
        self._parameters = counted_parameters(function.model)
        names = {id(weight): name for name, weight in function.model.named_parameters()}
        pairs = zip(self._parameters, direction, strict=True)
        self._tangent = {names[id(weight)]: part for weight, part in pairs}
        self._works: bool | None = None

    def are_right(self, x: Tensor, slopes: Tensor | None) -> bool:
        """Some operators give forward mode zeros, so it is compared with a backward pass."""
        if slopes is None:
            return False
        weights = noise_like(slopes).abs().copysign(slopes)  # nothing cancels in the sum
        expected = _dot(_pulled(self._function, x, weights, self._parameters), self._direction)
        return agree((weights * slopes).sum(), expected.to(slopes))

    def __call__(self, x: Tensor) -> Tensor:
        function, x = self._function, _laid_out(self._function, x)
        slopes = None if self._works is False else function.slopes(x, self._tangent)
        if slopes is not None and self._works is None:
            # In a batch of another size, rounding may have put a value across a ReLU's kink.
            self._works = self.are_right(x[:2], slopes[:2]) or self.are_right(
                x[:2], function.slopes(x[:2], self._tangent)
            )
        if slopes is not None and self._works:
            return slopes
        self._works, outputs = False, range(function.shape.numel())
        slopes = x.new_zeros(len(x), len(outputs), dtype=accumulation_dtype(function.dtype))
        for i, j, gradients in sample_gradients(function, x, outputs, self._parameters):
            slopes[i, j] = _dot(_dense(gradients), self._direction)
        return slopes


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
    size, group = checked_chunk_size(chunk_size, x1), Group.of(process_group, sync, model)
    with per_sample(model, transform, x1) as function:
        outputs = function.shape.numel()
        if (len(vector), vector.shape[1:].numel()) != (len(x2), outputs):
            raise ValueError(
                f"the vector has shape {tuple(vector.shape)}, but there are {len(x2)} samples "
                f"with {outputs} output(s) each"
            )
        rows = vector.detach().reshape(len(x2), outputs).clone()
        empty = x1.new_zeros(0, outputs, dtype=accumulation_dtype(function.dtype))
        if x2 is x1 and 0 < len(x1) <= size and group.size == 1:
            direction, slopes = _from_one_graph(function, x1, rows)
        else:
            direction, slopes = _direction(function, x2, rows, size, group), None
        push = _Pusher(function, direction)
        if slopes is not None and push.are_right(x1[:2], slopes[:2]):
            return slopes.to(empty).view(vector.shape)
        parts = [empty, *(push(x).to(empty) for x in _chunks(x1, size, group))]
        return gather_shards(torch.cat(parts), len(x1), group).view(len(x1), *vector.shape[1:])
