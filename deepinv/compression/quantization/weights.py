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
from deepinv.events.job import Job
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.state import Blob, State

DAMPING, SCARCE_DAMPING = 0.01, 0.1
# Rounding hides errors where the calibration tokens are quiet, and real tokens may not be.
COARSE_LINEAR_DAMPING = 0.3
_ROWS_AT_ONCE = 2048
_GROWTH = 2**26  # bytes. glibc does not reuse the place of one Gram matrix for the next


def _regression(
    layer: Layer, bits: int | None, samples: Iterator[tuple[Tensor, Tensor]], world: World
) -> Regression:
    """The normal equations that take the layer's outputs to those of the float graph."""
    matrix = layer.matrix().to(world.device)
    fit = Regression(matrix, layer.bias_name is not None)
    waiting: list[tuple[Tensor, Tensor]] = []

    def add() -> None:
        patches, rows = (torch.cat(one, 1).to(matrix) for one in zip(*waiting, strict=True))
        patches = F.pad(patches, (0, int(fit.with_bias)), value=1.0)
        fit.add(patches, rows - patches @ matrix.mT)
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
    if bits is None:
        return matrix.cpu(), None
    count = layer.width
    energy = torch.ones(()) if fit is None else fit.gram.diagonal(dim1=1, dim2=2)[:, None, :count]
    # The bias is stored in 32 bits, in units of the input's step times the weight's.
    bias = matrix[..., count:].abs().sum(-1, keepdim=True)
    finest = bias / (input_step or math.inf) / 2**26 + 1e-12
    grid = choose_qparams(matrix[..., :count], energy, bits, finest)
    if fit is None:
        matrix[..., :count] = grid.nearest(matrix[..., :count])
    else:
        release_freed_memory(_GROWTH)
        matrix = round_weights(matrix, fit.gram, grid, count)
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
        count = rows_needed(layer.width) * calibration.batch_size // views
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
    job: Job,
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
    for index, layer in job.progress("passing finished layers", numbered[:done]):
        if _is_fitted(layer) and done < len(layers):
            deque(activations.samples(index, layer), maxlen=0)
    with job.loop():
        for index, layer in job.progress("fitting layers", numbered[done:]):
            with gram_hint(layer.name, layer.width):
                samples, own_bits = activations.samples(index, layer), bits.get(layer.name)
                fit = _regression(layer, own_bits, samples, world) if _is_fitted(layer) else None
                with world.sync_errors():
                    own = world.is_main and _rounded(layer, fit, own_bits, steps.get(layer.name))
                del fit  # before the next layer's Gram matrix is made
            matrix, grid = broadcast_object(own, world.group)
            layer.store(matrix)
            finished.append({"matrix": Blob(f"{name}-{index}", layer.matrix), "grid": grid})
            job.safe_point(job.done, ends_step=False)
    pairs = zip(layers, finished, strict=True)
    return {layer.name: QParams(*saved["grid"]) for layer, saved in pairs if saved["grid"]}
