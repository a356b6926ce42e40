"""``deepinv.ntk``, in tiles that bound the memory and share the work, and what is read off it."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.derivatives.jvp import Transform
from deepinv.derivatives.samples import PerSample, check_batch, checked_chunk_size, per_sample
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group, ProcessGroup, even_batches
from deepinv.errors import oom_hint, setting
from deepinv.modules.channels import accumulation_dtype
from deepinv.tangent_kernel.contraction import Rows, inner
from deepinv.tangent_kernel.rows import Jacobian

KINDS = ("full", "trace", "diagonal")
_HELD_BYTES = 5 * 2**28  # of rows that wait to be multiplied
_TILE_BYTES = 3 * 2**27  # of one tile's rows, and of its activations
_MOST_ROWS = 2048  # of one tile


class Tile(NamedTuple):
    """A block of the kernel."""

    rank: int
    samples: range
    outputs: range


def _spans(whole: range, most: int) -> list[range]:
    return [whole[span.start : span.stop] for span in even_batches(len(whole), most)]


def _tiles(count: int, most: int, outputs: list[range], ranks: int) -> list[Tile]:
    shards = (range(count)[Group(rank, ranks).shard(count)] for rank in range(ranks))
    spans = [(rank, span) for rank, shard in enumerate(shards) for span in _spans(shard, most)]
    return [Tile(rank, span, some) for (rank, span), some in product(spans, outputs)]


def _is_mine(row: int, column: int, count: int) -> bool:
    """Of two mirrored blocks, one is computed. Going round a circle gives each row as many."""
    ahead = (column - row) % count
    return 2 * ahead < count or (2 * ahead == count and row < column)


class _Kernel:
    def __init__(
        self, function: PerSample, x1: Tensor, x2: Tensor | None, kind: str, group: Group
    ) -> None:
        example = x1 if len(x1) else x1.new_zeros(1, *x1.shape[1:])
        self._jacobian = Jacobian(function, example, kind == "full")
        self._x1, self._x2, self._kind, self._group = x1, x2, kind, group
        self._outputs = function.shape.numel()
        sizes = (len(x1), len(x1 if x2 is None else x2), self._outputs, self._outputs)
        shape = sizes[: {"trace": 2, "diagonal": 3, "full": 4}[kind]]
        dtype = accumulation_dtype(function.dtype)
        gigabytes = math.prod(shape) * dtype.itemsize / 1e9
        with oom_hint(setting("images"), f"the kernel ({gigabytes:.1f} GB)"):
            self._result = x1.new_zeros(shape, dtype=dtype)

    def _rows(self, x: Tensor, tile: Tile) -> Rows:
        return self._jacobian.rows(x[tile.samples.start : tile.samples.stop], tile.outputs)

    def _add(self, row: Tile, column: Tile, left: Rows, right: Rows) -> None:
        full = self._kind == "full"
        with torch.autocast(self._result.device.type, enabled=False):
            block = inner(left, right, full)
        block = (block.sum(2) if self._kind == "trace" else block).to(self._result)
        copies = [(row, column, block)]
        if self._x2 is None and row != column:
            copies.append(
                (column, row, block.permute(1, 0, 3, 2) if full else block.swapaxes(0, 1))
            )
        for down, across, values in copies:
            spans = (down.samples, across.samples, down.outputs, across.outputs)[: values.ndim]
            self._result[tuple(slice(span.start, span.stop) for span in spans)] += values

    def _held(self, tiles: list[Tile]) -> Iterator[dict[int, Rows]]:
        """This rank's rows, by the number of their tile, as many at a time as memory allows."""
        held: dict[int, Rows] = {}
        size = 0
        for number, tile in enumerate(tiles):
            if tile.rank == self._group.rank:
                held[number] = self._rows(self._x1, tile)
                size += held[number].nbytes
                if size > self._budget:
                    yield held
                    held.clear()
                    size = 0
        yield held

    def _multiply(self, most: int, outputs: list[range]) -> None:
        rows = columns = _tiles(len(self._x1), most, outputs, self._group.size)
        if self._x2 is not None:
            columns = _tiles(len(self._x2), most, outputs, 1)
        for held in self._held(rows):
            for number, column in enumerate(columns):
                is_square = self._x2 is None
                wanted = [row for row in held if not is_square or _is_mine(row, number, len(rows))]
                if wanted:
                    right = held.get(number) if is_square else None
                    right = right or self._rows(self._x1 if self._x2 is None else self._x2, column)
                    for row in wanted:
                        self._add(rows[row], column, held[row], right)
                    del right

    def compute(self, chunk_size: int | None) -> Tensor:
        if not self._result.numel():
            return self._result
        kept, most = self._jacobian.row_bytes, checked_chunk_size(chunk_size, self._x1)
        if chunk_size is None:
            most = min(most, max(1, _TILE_BYTES // max(kept, self._jacobian.sample_bytes)))
        most = min(most, max(self._result.shape[:2]))
        # A caller's small chunks hold little. It is their own way to trade time for memory.
        self._budget = _HELD_BYTES if chunk_size is None else 0
        rows = max(1, min(_MOST_ROWS, _TILE_BYTES // kept))
        together = max(1, rows // most)
        if self._kind == "full":
            if chunk_size is None:
                most, together = min(most, max(1, rows // self._outputs)), rows
            self._multiply(most, _spans(range(self._outputs), together))
        else:
            # Few outputs at a time, so that all samples are held and none is computed twice.
            own = self._group.shard_sizes(len(self._x1))[0]
            together = min(together, max(1, _HELD_BYTES // (kept * own)))
            for outputs in _spans(range(self._outputs), together):
                self._multiply(most, [outputs])
        all_reduce_sum(self._result, self._group)
        return self._result


def ntk(
    model: Callable[..., Any],
    x1: Tensor,
    x2: Tensor | None = None,
    *,
    kind: str = "full",
    transform: Transform | None = None,
    chunk_size: int | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
) -> Tensor:
    """The empirical neural tangent kernel ``J(x1) J(x2)^T`` (Jacot et al. 2018), detached.

    ``J`` is the Jacobian of a sample's flattened output by the parameters that require grad.
    Linear, convolution and normalisation layers give their part from their inputs and output
    gradients (Novak et al. 2022). Every other parameter takes a backward pass for each sample and
    output. The rows are sharded over the ranks: every rank must call this with the same arguments,
    and gets the whole kernel. The model must be as ``jacobian`` needs it, and is left as it was.

    Args:
        model: A module, plain or wrapped.
        x1: N samples.
        x2: M samples; by default ``x1``.
        kind: ``"full"`` gives (N, M, a, b), ``"diagonal"`` its entries with a = b as (N, M, a),
            and ``"trace"`` their sum as (N, M).
        transform: As in ``jvp``.
        chunk_size: The most samples of each set whose Jacobian is held at once. Smaller chunks
            need less memory and more passes. By default about 1.3 GB of rows are held.
        process_group: The ranks that share the work, with the default of ``jvp_penalty``.
        sync: ``False`` keeps to this process.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> ntk(model, torch.tensor([[1.0, 0.0], [1.0, 2.0]]), kind="trace")
        tensor([[1., 1.],
                [1., 5.]])
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
    check_batch(x1, "x1")
    check_batch(x1 if x2 is None else x2, "x2")
    checked_chunk_size(chunk_size, x1)
    group = Group.of(process_group, sync, model)
    with per_sample(model, transform, x1) as function:
        return _Kernel(function, x1, None if x2 is x1 else x2, kind, group).compute(chunk_size)


def trace_of(kernel: Tensor) -> Tensor:
    """The (N, N) kernel from one of any kind, in float64."""
    kernel = kernel.diagonal(0, 2, 3) if kernel.ndim == 4 else kernel
    return kernel.reshape(*kernel.shape[:2], -1).sum(2, dtype=torch.float64)


def centred(kernel: Tensor) -> Tensor:
    """The kernel of the gradients less their mean over the samples."""
    kernel = kernel - kernel.mean(0)
    return kernel - kernel.mean(1, keepdim=True)


def alignment(first: Tensor, second: Tensor) -> float | None:
    """The cosine between two matrices (Cristianini et al. 2001), or None if one is zero."""
    lengths = first.norm() * second.norm()
    return float((first * second).sum() / lengths) if lengths else None
