"""Refit each layer on the quantized activations that it will get, and round its weights."""

import math
from collections import deque
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.compression.least_squares import (
    WIDEST,
    Regression,
    gram_hint,
    rows_needed,
    sample_rows,
)
from deepinv.compression.quantization.calibration import ActivationCache, Calibration
from deepinv.compression.quantization.gptq_rounding import QParams, choose_qparams, round_weights
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.qdq import input_scales
from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.progress import Progress
from deepinv.execution.state import Blob, State

DAMPING, SCARCE_DAMPING = 0.01, 0.1
# Rounding hides errors where the calibration tokens are quiet, and real tokens may not be.
COARSE_LINEAR_DAMPING = 0.3
_ROWS_AT_ONCE = 2048
_GROWTH = 2**26  # bytes. glibc does not reuse the place of one Gram matrix for the next


def _blocks(layer: Layer, widest: int) -> int:
    """Into how many equal blocks of inputs the layer's fit is split. Its cost is cubic in each."""
    if not layer.is_convolution or layer.groups > 1:
        return 1
    channels, fewest = layer.weight.shape[1], -(-layer.width // widest)
    return next((count for count in range(fewest, 3 * fewest) if channels % count == 0), 1)


def _split(x: Tensor, blocks: int, width: int) -> Tensor:
    """The columns in ``blocks`` groups. Each gets its share of any after ``width``, the bias."""
    if blocks == 1:
        return x
    rest = (x[..., width:] / blocks).expand(blocks, -1, -1)
    return torch.cat((x[0, :, :width].unflatten(1, (blocks, -1)).transpose(0, 1), rest), -1)


def _joined(x: Tensor, blocks: int, width: int) -> Tensor:
    """The inverse of ``_split``."""
    if blocks == 1:
        return x
    own = width // blocks
    return torch.cat((x[..., :own].transpose(0, 1).flatten(1), x[..., own:].sum(0)), 1)[None]


def _regression(
    layer: Layer,
    bits: int | None,
    samples: Iterator[tuple[Tensor, Tensor]],
    blocks: int,
    world: World,
) -> Regression:
    """The normal equations that take the layer's outputs to those of the float graph.

    Each of the ``blocks`` makes up for an equal share of the error.
    """
    matrix = layer.matrix().to(world.device)
    fit = Regression(_split(matrix, blocks, layer.width), layer.bias_name is not None)
    waiting: list[tuple[Tensor, Tensor]] = []

    def add() -> None:
        patches, rows = (torch.cat(one, 1).to(matrix) for one in zip(*waiting, strict=True))
        errors = rows - patches @ matrix[..., : layer.width].mT
        errors -= matrix[:, None, :, -1] if fit.with_bias else 0
        patches = F.pad(_split(patches, blocks, layer.width), (0, int(fit.with_bias)), value=1.0)
        fit.add(patches, errors / blocks)
        waiting.clear()

    for sample in samples:
        waiting.append(sample)
        if sum(rows.shape[1] for _, rows in waiting) >= _ROWS_AT_ONCE:
            add()
    if waiting:
        add()
    is_coarse = bits == 4 and not layer.is_convolution
    fit.finish(world.group, COARSE_LINEAR_DAMPING if is_coarse else DAMPING, SCARCE_DAMPING)
    return fit


def _refit_damping(layer: Layer, bits: int | None) -> float:
    """A free refit learns the calibration images, so it is held unless errors are large.

    A few outlying tokens would rule a linear layer's refit, which moves little but the bias.
    """
    if not layer.is_convolution:
        return 1000
    return 0.1 if bits == 4 else 1


def _rounded(
    layer: Layer, fit: Regression | None, bits: int | None, input_step: float | None
) -> tuple[Tensor, QParams | None]:
    release_freed_memory(_GROWTH)
    matrix = layer.matrix().double() if fit is None else fit.solution(_refit_damping(layer, bits))
    count, blocks = layer.width, len(matrix) // layer.groups
    matrix = _joined(matrix, blocks, count)
    if bits is None:
        return matrix.cpu(), None
    energy = torch.ones(())
    if fit is not None:
        energy = _joined(fit.gram.diagonal(dim1=1, dim2=2)[:, None], blocks, count)[..., :count]
    # The bias is stored in 32 bits, in units of the input's step times the weight's.
    bias = matrix[..., count:].abs().sum(-1, keepdim=True)
    finest = bias / (input_step or math.inf) / 2**26 + 1e-12
    grid = choose_qparams(matrix[..., :count], energy, bits, finest)
    if fit is None:
        matrix[..., :count] = grid.nearest(matrix[..., :count])
    else:
        release_freed_memory(_GROWTH)
        parts = round_weights(_split(matrix, blocks, count), fit.gram, grid, count // blocks)
        matrix = _joined(parts, blocks, count)
    return matrix.cpu(), QParams(grid.scale.cpu(), grid.zero.cpu(), bits)


def _is_fitted(layer: Layer) -> bool:
    return not layer.is_transposed and layer.width <= WIDEST


class _Activations:
    """Walks through both graphs together, so that each node runs once for each view."""

    def __init__(self, quantized: Graph, reference: Graph, calibration: Calibration) -> None:
        self._calibration, self._twins = calibration, find_layers(reference)
        self._inputs = ActivationCache(quantized, calibration.batch)
        self._outputs = ActivationCache(reference, calibration.batch)

    def samples(self, index: int, layer: Layer) -> Iterator[tuple[Tensor, Tensor]]:
        """Batch by batch, patches of the layer's quantized input, and the float model's output."""
        release_freed_memory()
        calibration, twin = self._calibration, self._twins[index]
        views = calibration.views_for(layer.name)
        starts = calibration.starts(views)
        count = (
            rows_needed(layer.width // _blocks(layer, calibration.effort.widest))
            * calibration.batch_size
            // views
        )
        bias = 0 if twin.bias_node is None else twin.matrix()[:, None, :, -1]
        xs = self._inputs.advance(layer.graph.position(layer.node), layer.node.input[0], starts)
        ys = self._outputs.advance(twin.graph.position(twin.node) + 1, twin.node.output[0], starts)
        for start, x, y in zip(starts, xs, ys, strict=True):
            pair = torch.from_numpy(x), torch.from_numpy(y)
            patches, rows = sample_rows(layer.geometry(x.shape), *pair, count, start + index)
            yield patches, rows + bias


def fit_weights(
    quantized: Graph,
    reference: Graph,
    bits: Mapping[str, int],
    calibration: Calibration,
    finished: list[State],
    name: str,
    progress: Progress,
) -> dict[str, QParams]:
    """Put the weights of ``quantized`` on grids of ``bits``, in place. Every rank must call this.

    Each layer makes up for the errors of those before it. One with no ``bits`` is only refitted.
    ``finished`` holds the layers so far for a checkpoint, in blocks that are called by ``name``.
    """
    world, layers, steps = calibration.world, find_layers(quantized), input_scales(quantized)
    for layer, saved in zip(layers, finished, strict=False):
        layer.store(saved["matrix"].read())
    done = len(finished)
    activations, numbered = _Activations(quantized, reference, calibration), [*enumerate(layers)]
    # With the same stops as before, ONNX Runtime fuses the same nodes, and rounds as it did.
    for index, layer in progress.iterate("passing finished layers", numbered[:done]):
        if _is_fitted(layer) and done < len(layers):
            deque(activations.samples(index, layer), maxlen=0)
    with progress.loop():
        for index, layer in progress.iterate("fitting layers", numbered[done:]):
            with gram_hint(layer.name, layer.width):
                samples, own_bits = activations.samples(index, layer), bits.get(layer.name)
                blocks = _blocks(layer, calibration.effort.widest)
                fit = (
                    _regression(layer, own_bits, samples, blocks, world)
                    if _is_fitted(layer)
                    else None
                )
                with world.sync_errors():
                    own = world.is_main and _rounded(layer, fit, own_bits, steps.get(layer.name))
                del fit  # before the next layer's Gram matrix is made
            matrix, grid = broadcast_object(own, world.group)
            layer.store(matrix)
            finished.append({"matrix": Blob(f"{name}-{index}", layer.matrix), "grid": grid})
            progress.safe_point()
    pairs = zip(layers, finished, strict=True)
    return {layer.name: QParams(*saved["grid"]) for layer, saved in pairs if saved["grid"]}
