"""Fit the layers in turn, each on the quantized activations that it will get."""

from collections.abc import Iterator, Mapping

import torch

from deepinv.compression.least_squares import gram_hint, rows_needed, sample_rows
from deepinv.compression.quantization.calibration import ActivationCache, Calibration
from deepinv.compression.quantization.gptq_rounding import WeightGrid
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layer_fit import (
    Blocks,
    Rows,
    Solution,
    is_fitted,
    normal_equations,
    solve,
)
from deepinv.compression.quantization.layers import find_layers
from deepinv.distributed.collectives import all_gather_objects
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.progress import Progress
from deepinv.execution.state import Blob, State

_RELEASE_AFTER_BYTES = 2**26  # less is not worth handing back: the next layer would take it again


class _LayerFitter:
    """Fits layers as it steps through both graphs together, running each node once for each view.

    Its methods take the index of a layer, and must be called in the order of the layers.
    """

    def __init__(self, quantized: Graph, reference: Graph, calibration: Calibration) -> None:
        self.layers = find_layers(quantized)
        self._float_layers = find_layers(reference)
        self._calibration = calibration
        self._quantized = ActivationCache(quantized, calibration.batch)
        self._reference = ActivationCache(reference, calibration.batch)

    def _blocks(self, index: int) -> Blocks:
        return Blocks.of(self.layers[index], self._calibration.effort.max_block_width)

    def _samples(self, index: int) -> Iterator[Rows]:
        """Batch by batch, patches of the layer's quantized input, and the float model's output."""
        release_freed_memory(_RELEASE_AFTER_BYTES)
        calibration = self._calibration
        layer, float_layer = self.layers[index], self._float_layers[index]
        views = calibration.views_for(layer.name)
        starts = calibration.starts(views)
        total_rows = rows_needed(self._blocks(index).block_width)
        rows_per_batch = total_rows * calibration.batch_size // views

        before_layer = layer.graph.position(layer.node)
        after_float_layer = float_layer.graph.position(float_layer.node) + 1
        inputs = self._quantized.advance(before_layer, layer.input, starts)
        float_output = float_layer.node.outputs[0].name
        outputs = self._reference.advance(after_float_layer, float_output, starts)
        # The output of a MatMul lacks its bias, which the Add after it holds.
        later_bias = 0 if float_layer.bias_node is None else float_layer.matrix()[:, None, :, -1]
        for start, x, y in zip(starts, inputs, outputs, strict=True):
            patches, expected = sample_rows(
                layer.geometry(x.shape),
                torch.from_numpy(x),
                torch.from_numpy(y),
                count=rows_per_batch,
                seed=start + index,
            )
            yield patches, expected + later_bias

    def skip(self, index: int) -> None:
        """Run the views up to a layer that a checkpoint has restored, as its fit did.

        With the same stops, ONNX Runtime fuses the same nodes, and rounds as it did.
        """
        if is_fitted(self.layers[index]):
            for _ in self._samples(index):
                pass

    def fit(self, index: int, bits: int | None) -> Solution:
        """Fit one layer. The ranks split the views to sum, and then its outputs to solve for."""
        layer, blocks, world = self.layers[index], self._blocks(index), self._calibration.world
        outputs = world.group.shard(layer.output_channels // layer.groups)
        regression = solution = None
        with gram_hint(layer.name, layer.width):
            if is_fitted(layer):
                samples = self._samples(index)
                regression = normal_equations(layer, samples, blocks=blocks, bits=bits, world=world)
            with world.sync_errors():
                if outputs.start < outputs.stop:
                    solution = solve(layer, regression, blocks=blocks, bits=bits, outputs=outputs)
        parts = all_gather_objects(solution, world.host_group)
        return Solution.joined([part for part in parts if part is not None])


def fit_weights(
    quantized: Graph,
    reference: Graph,
    *,
    bits: Mapping[str, int],
    calibration: Calibration,
    progress: Progress,
    finished: list[State],
    blob_prefix: str,
) -> dict[str, WeightGrid]:
    """Put the weights of ``quantized`` on grids of ``bits``, in place. Every rank must call this.

    Each layer makes up for the errors of those before it. One with no ``bits`` is only refitted.
    ``finished`` has the layers that a checkpoint restored, and gains each further one.
    """
    fitter = _LayerFitter(quantized, reference, calibration)
    layers = fitter.layers
    for layer, saved in zip(layers, finished, strict=False):
        layer.store(saved["matrix"].read())
    remaining = range(len(finished), len(layers))
    if remaining:
        for index in progress.iterate("passing finished layers", range(len(finished))):
            fitter.skip(index)
    with progress.loop():
        for index in progress.iterate("fitting layers", remaining):
            layer = layers[index]
            matrix, grid = fitter.fit(index, bits.get(layer.name))
            layer.store(matrix)
            finished.append({"matrix": Blob(f"{blob_prefix}-{index}", layer.matrix), "grid": grid})
            progress.safe_point()
    return {
        layer.name: WeightGrid(*saved["grid"])
        for layer, saved in zip(layers, finished, strict=True)
        if saved["grid"] is not None
    }
