"""Collectives that forward mode, reverse mode of any order and ``vmap`` can pass through.

Everything rests on gathering and on its adjoint. Ranks gather moments instead of summing powers,
because a variance taken from sums of squares cancels when the mean is large.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from deepinv.distributed.group import Group


class _Linear(torch.autograd.Function):
    """A linear map over ranks, which needs no more context than its group."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Group], output: Tensor) -> None:
        ctx.group = inputs[1]


class _Gather(_Linear):
    @staticmethod
    def forward(x: Tensor, group: Group) -> Tensor:
        rows = x.new_empty(group.size, *x.shape)
        dist.all_gather(list(rows), x.contiguous(), group=group.handle)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOwnRow.apply(grad, ctx.group), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Gather.apply(tangent, ctx.group)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], x: Tensor, group: Group) -> tuple[Tensor, int]:
        return _Gather.apply(x.movedim(in_dims[0], 0), group), 1


class _SumOwnRow(_Linear):
    @staticmethod
    def forward(rows: Tensor, group: Group) -> Tensor:
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group.handle)
        return received.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, ctx.group), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _SumOwnRow.apply(tangent, ctx.group)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], x: Tensor, group: Group) -> tuple[Tensor, int]:
        return _SumOwnRow.apply(x.movedim(in_dims[0], 1), group), 0


def gather(x: Tensor, group: Group) -> Tensor:
    """Every rank's ``x``, stacked in rank order. A tangent travels with its value."""
    if not group.communicates:
        return x.unsqueeze(0)
    value, tangent = forward_ad.unpack_dual(x)
    if tangent is None:
        return _Gather.apply(x, group)
    both = _Gather.apply(torch.stack((value, tangent)), group)
    return forward_ad.make_dual(both[:, 0].clone(), both[:, 1].clone())


def gather_rows(rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """Every rank's ``rows``, joined in rank order. ``counts`` says how many each has."""
    padding = rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])
    padded = gather(torch.cat((rows, padding)), group)
    return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])


def gather_shards(shard: Tensor, total: int, group: Group) -> Tensor:
    """The whole batch of ``total`` samples, from each rank's ``group.shard(total)``."""
    return gather_rows(shard, group.shard_sizes(total), group)


def exchange_rows(
    rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group
) -> Tensor:
    """Send consecutive ``rows`` to the ranks, and return what they send, in rank order.

    ``sent`` and ``received`` count the rows to and from each rank. It is not differentiable.
    """
    if not group.communicates:
        return rows
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), list(received), list(sent), group.handle)
    return result


def all_gather_objects(value: Any, group: Group) -> list[Any]:
    """Every rank's small Python value, in rank order."""
    values = [value] * group.size
    if group.communicates:
        dist.all_gather_object(values, value, group=group.handle)
    return values


def gather_objects(value: Any, group: Group) -> list[Any]:
    """On the group's rank 0, every rank's value in rank order. Elsewhere, nothing."""
    values = [value] * group.size * (group.rank == 0)
    if group.communicates:
        dist.gather_object(value, values or None, group_dst=0, group=group.handle)
    return values


def broadcast_object(value: Any, group: Group) -> Any:
    """The value of the group's rank 0."""
    values = [value]
    if group.communicates:
        dist.broadcast_object_list(values, group_src=0, group=group.handle)
    return values[0]


def all_reduce_max(numbers: list[int], group: Group) -> list[int]:
    """Each number's maximum over a group that works on the CPU."""
    values = torch.tensor(numbers)
    if group.communicates:
        dist.all_reduce(values, dist.ReduceOp.MAX, group=group.handle)
    return values.tolist()


def broadcast_tensors(tensors: Iterable[Tensor], group: Group) -> None:
    """Overwrite each tensor with that of the group's rank 0."""
    for tensor in tensors if group.communicates else ():
        dist.broadcast(buffer := tensor.detach().contiguous(), group_src=0, group=group.handle)
        tensor.detach().copy_(buffer)


def all_reduce_sum(x: Tensor, group: Group) -> None:
    """In place, and not differentiable."""
    if group.communicates:
        dist.all_reduce(x, group=group.handle)
