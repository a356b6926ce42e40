"""How long a quantization will take, from a timed pass through its graph."""

import time

from deepinv.compression.least_squares import fit_seconds, rows_needed
from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layer_fit import Blocks, is_fitted
from deepinv.compression.quantization.layers import find_layers
from deepinv.compression.quantization.probe import Probe

_USUAL_TRIALS = 12  # of the search for sensitive activations, which makes between 1 and about 40
_SIMULATION_SLOWDOWN = 1.5  # the time of a pass that simulates quantizers, over one in float
_CHECKED_VIEWS = 64  # in the checks of the file, and for its latency
_LAYER_SECONDS = 0.04  # for a layer's two sessions, and for rounding it column by column


def _pass_seconds(graph: Graph, calibration: Calibration) -> tuple[float, float]:
    """The time to open a session of ``graph``, and that to make one view and run it.

    The pass gives each layer's output, so that ONNX Runtime fuses as little as in the real ones.
    """
    probe = Probe(graph, [layer.output for layer in find_layers(graph)])
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        probe(calibration.batch(0))
        seconds.append(time.perf_counter() - began)
    with_opening, without_opening = seconds
    return max(0.0, with_opening - without_opening), without_opening / calibration.batch_size


def quantization_seconds(graph: Graph, calibration: Calibration) -> float:
    """The estimated time of one attempt, whose work the ranks of ``calibration`` share."""
    effort, world = calibration.effort, calibration.world
    opening_seconds, view_seconds = _pass_seconds(graph, calibration)
    layers = [layer for layer in find_layers(graph) if is_fitted(layer)]

    fitting_seconds = 0.0
    for layer in layers:
        blocks = Blocks.of(layer, effort.max_block_width)
        positions = calibration.sizes[layer.output] / layer.weight.itemsize / layer.output_channels
        rows = min(rows_needed(blocks.block_width), positions * calibration.views_for(layer.name))
        outputs = layer.output_channels // layer.groups
        each_block = fit_seconds(blocks.block_width, outputs, int(rows), world.device)
        fitting_seconds += layer.groups * blocks.count * each_block

    # The ranges come from plain and augmented views. The fits run a quantized and a float graph.
    fitted_views = max((calibration.views_for(layer.name) for layer in layers), default=0)
    views = 2 * effort.range_views + _USUAL_TRIALS * calibration.trial_views + 2 * fitted_views
    shared = _SIMULATION_SLOWDOWN * views * view_seconds + fitting_seconds
    serial = (
        _USUAL_TRIALS * opening_seconds
        + _LAYER_SECONDS * len(layers)
        + _CHECKED_VIEWS * view_seconds
    )
    return shared / world.group.size + serial
