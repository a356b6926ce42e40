"""Refit one layer by least squares, and round its weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.compression.least_squares import WIDEST, Regression
from deepinv.compression.quantization.gptq_rounding import WeightGrid, choose_grid, round_weights
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.qdq import input_step
from deepinv.distributed.launch import World
from deepinv.execution.allocator import release_freed_memory

# Patches of a layer's input, and the outputs that it should give. Each is (groups, rows, columns).
Rows = tuple[Tensor, Tensor]

# Each damping is a ridge penalty on the change of the weights. Its unit is the inputs' mean energy,
# which is the mean of the Gram matrix's diagonal.
_DAMPING = 0.01
_SCARCE_DAMPING = 0.1  # times the layer's width over its number of rows, and added to the above
# Rounding moves errors to inputs that are small in calibration, but may be large in real tokens.
_4_BIT_LINEAR_DAMPING = 0.3
# An undamped refit overfits the calibration images. It may move more at 4 bits, for larger errors.
_REFIT_DAMPING = 1
_4_BIT_REFIT_DAMPING = 0.1
# A few outlying tokens would dominate a linear layer's refit, so little but its bias may change.
_LINEAR_REFIT_DAMPING = 1000

_MAX_BIAS_STEPS = 2**26  # so that the bias stays well within its 32 bits while it is fitted
_ROWS_AT_ONCE = 2048  # for an efficient matrix product
_RELEASE_AFTER_BYTES = 2**26  # glibc does not reuse the place of one Gram matrix for the next


class Solution(NamedTuple):
    """A layer's new ``matrix``, and the ``grid`` that it lies on if it is quantized."""

    matrix: Tensor
    grid: WeightGrid | None

    @classmethod
    def joined(cls, parts: Sequence["Solution"]) -> "Solution":
        """The whole layer's solution, from ``parts`` for consecutive slices of its outputs."""
        matrix = torch.cat([part.matrix for part in parts], 1)
        grids = [part.grid for part in parts if part.grid is not None]
        if not grids:
            return cls(matrix, None)
        scale = torch.cat([grid.scale for grid in grids], 1)
        zero = torch.cat([grid.zero for grid in grids], 1)
        return cls(matrix, WeightGrid(scale, zero, grids[0].bits))


def is_fitted(layer: Layer) -> bool:
    """Whether the layer gets a least-squares fit. If not, it is rounded to the nearest values."""
    return not layer.is_transposed and layer.width <= WIDEST


@dataclass(frozen=True)
class Blocks:
    """Equal blocks of a layer's inputs, which are fitted apart. A fit is cubic in its width."""

    count: int
    width: int  # of the whole layer

    @classmethod
    def of(cls, layer: Layer, max_width: int) -> "Blocks":
        """The fewest blocks of whole channels and at most ``max_width`` weights, or else one."""
        if is_fitted(layer) and layer.is_convolution and layer.groups == 1:
            channels = layer.weight.shape[1]
            fewest = math.ceil(layer.width / max_width)
            for count in range(fewest, 3 * fewest):  # smaller blocks would fit too poorly
                if channels % count == 0:
                    return cls(count, layer.width)
        return cls(1, layer.width)

    @property
    def block_width(self) -> int:
        return self.width // self.count

    def split(self, x: Tensor) -> Tensor:
        """From (1, rows, width) to (count, rows, block_width), with or without a column of biases.

        The blocks share a bias equally.
        """
        if self.count == 1:
            return x
        weights = x[0, :, : self.width].unflatten(1, (self.count, -1)).transpose(0, 1)
        bias = (x[..., self.width :] / self.count).expand(self.count, -1, -1)
        return torch.cat((weights, bias), -1)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of ``split``."""
        if self.count == 1:
            return x
        weights = x[..., : self.block_width].transpose(0, 1).flatten(1)
        bias = x[..., self.block_width :].sum(0)
        return torch.cat((weights, bias), 1)[None]


def _in_chunks(samples: Iterable[Rows]) -> Iterator[list[Rows]]:
    """The ``samples`` in lists of about ``_ROWS_AT_ONCE`` rows. The one list is used again."""
    chunk: list[Rows] = []
    for sample in samples:
        chunk.append(sample)
        if sum(patches.shape[1] for patches, _ in chunk) >= _ROWS_AT_ONCE:
            yield chunk
            chunk.clear()
    if chunk:
        yield chunk


def _add_chunk(regression: Regression, matrix: Tensor, blocks: Blocks, chunk: list[Rows]) -> None:
    """Add the rows to ``regression``. Each block gets an equal share of the error of ``matrix``."""
    patches = torch.cat([patches for patches, _ in chunk], 1).to(matrix)
    expected = torch.cat([outputs for _, outputs in chunk], 1).to(matrix)
    errors = expected - patches @ matrix[..., : blocks.width].mT
    patches = blocks.split(patches)
    if regression.with_bias:
        errors -= matrix[:, None, :, -1]
    bias_columns = 1 if regression.with_bias else 0
    patches = F.pad(patches, (0, bias_columns), value=1.0)
    regression.add(patches, errors / blocks.count)


def normal_equations(
    layer: Layer, samples: Iterable[Rows], *, blocks: Blocks, bits: int | None, world: World
) -> Regression:
    """The regression that takes the layer's outputs to those in all ranks' ``samples``."""
    matrix = layer.matrix().to(world.device)
    regression = Regression(blocks.split(matrix), with_bias=layer.bias_name is not None)
    for chunk in _in_chunks(samples):
        _add_chunk(regression, matrix, blocks, chunk)
    is_4_bit_linear = bits == 4 and not layer.is_convolution
    damping = _4_BIT_LINEAR_DAMPING if is_4_bit_linear else _DAMPING
    regression.finish(world.group, damping, _SCARCE_DAMPING)
    return regression


def _refit_damping(layer: Layer, bits: int | None) -> float:
    if not layer.is_convolution:
        return _LINEAR_REFIT_DAMPING
    return _4_BIT_REFIT_DAMPING if bits == 4 else _REFIT_DAMPING


def _min_step(layer: Layer, matrix: Tensor) -> Tensor:
    """Each output's smallest weight step at which its bias fits in INT32, as (groups, outputs, 1).

    The bias is stored in units of the input's step times the weight's. A float input sets no limit.
    """
    bias = matrix[..., layer.width :].abs().sum(-1, keepdim=True)
    return bias / (input_step(layer) or math.inf) / _MAX_BIAS_STEPS + 1e-12


def solve(
    layer: Layer, regression: Regression | None, *, blocks: Blocks, bits: int | None, outputs: slice
) -> Solution:
    """Refit and round the weights for those ``outputs`` of each group. The result is on the CPU.

    With no ``bits`` they are only refitted, and with no ``regression`` only rounded.
    """
    release_freed_memory(_RELEASE_AFTER_BYTES)
    width = layer.width
    if regression is None:
        matrix = layer.matrix()[:, outputs].double()
        energy = torch.ones(())
    else:
        matrix = blocks.join(regression.solution(_refit_damping(layer, bits), outputs))
        diagonal = regression.gram.diagonal(dim1=1, dim2=2)[:, None]
        energy = blocks.join(diagonal)[..., :width]  # (groups, 1, width)
    if bits is None:
        return Solution(matrix.cpu(), None)

    grid = choose_grid(matrix[..., :width], energy, bits, _min_step(layer, matrix))
    if regression is None:
        matrix[..., :width] = grid.nearest(matrix[..., :width])
    else:
        release_freed_memory(_RELEASE_AFTER_BYTES)
        rounded = round_weights(blocks.split(matrix), regression.gram, grid, blocks.block_width)
        matrix = blocks.join(rounded)
    return Solution(matrix.cpu(), WeightGrid(grid.scale.cpu(), grid.zero.cpu(), bits))
