"""Post-training quantization (PTQ) of a float ONNX graph."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.quantization import inspection
from deepinv.compression.quantization.calibration import Calibration, Sample
from deepinv.compression.quantization.effort import effort_of
from deepinv.compression.quantization.equalization import equalize_streams
from deepinv.compression.quantization.graph import Graph, reads
from deepinv.compression.quantization.layers import find_layers, normalize_layers
from deepinv.compression.quantization.placement import Placement, Placer
from deepinv.compression.quantization.planning import Measure, Planner
from deepinv.compression.quantization.qdq import quantize_activations, quantize_weights
from deepinv.compression.quantization.ranges import Grid
from deepinv.compression.quantization.rewrites import tidy
from deepinv.compression.quantization.targets import TARGETS
from deepinv.compression.quantization.weights import fit_weights
from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context, setting
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.progress import Progress
from deepinv.execution.state import DictState
from deepinv.models.onnx.export import simplify
from deepinv.models.onnx.opsets import OLDEST, opset_of
from deepinv.models.onnx.runtime import Feed

OLDEST_OPSETS = {8: OLDEST, 4: 21}  # by the weights' bits
_SMALL_LAYER = 0.01  # of all weights
_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv"}


class Quantized(NamedTuple):
    """A serialised QDQ model, and what was done to make it.

    ``layer_bits`` is the width in which each weight is stored, and ``float_operators`` the type of
    each node that computes in float. ``float_tensors`` were too sensitive to quantize.
    ``layer_errors`` is the relative error of each layer's output. ``convolutions`` counts those
    with quantized inputs and weights, and all.
    """

    file: bytes
    layer_bits: dict[str, int]
    float_operators: dict[str, str]
    float_tensors: list[str]
    layer_errors: dict[str, float]
    convolutions: tuple[int, int]


def _prepared(model: onnx.ModelProto, weight_bits: int, feed: Feed | None) -> Graph:
    if any(node.op_type in _QUANTIZED for node in model.graph.node):
        raise UserError("the graph is already quantized")
    graph = Graph.of(simplify(model, max(opset_of(model), OLDEST_OPSETS[weight_bits])), feed)
    normalize_layers(graph)
    layers = find_layers(graph)
    if not layers:
        raise UserError("the graph has no convolution or linear layer with float32 weights")
    for layer in layers:
        if not np.isfinite(layer.matrix().numpy()).all():
            raise UserError(f"the weights of {layer.name} are not finite")
    return graph


def _beside_images(graph: Graph) -> set[str]:
    """The nodes that see only the other inputs, whose one value would give them no range."""
    reached = {graph.input}
    for node in graph.nodes:
        reached.update(node.output if reached.intersection(reads(node)) else ())
    return {node.name for node in graph.nodes if not reached.intersection(node.output)}


def _last_layers(graph: Graph) -> list[str]:
    """For each output, the last layer on which it depends."""
    names = [layer.name for layer in find_layers(graph, with_excluded=True)]
    latest: dict[str, int] = {}
    for node in graph.nodes:
        before = max((latest.get(name, 0) for name in reads(node)), default=0)
        latest |= dict.fromkeys(
            node.output, names.index(node.name) if node.name in names else before
        )
    return [names[latest.get(output, 0)] for output in graph.outputs]


class Quantizer:
    """Refuses at once a graph that cannot be quantized, so that no images are made for it.

    The nodes that a glob in ``exclude`` covers keep their weights, and read float tensors.
    """

    def __init__(
        self,
        graph: onnx.ModelProto,
        *,
        weight_bits: int,
        target: str,
        exclude: Sequence[str] = (),
        feed: Feed | None = None,
    ) -> None:
        if target not in TARGETS:
            raise UserError(
                f"{setting('target')} must be one of {', '.join(TARGETS)}, not {target}"
            )
        self._target, self._weight_bits = TARGETS[target], weight_bits
        if weight_bits not in self._target.weight_bits:
            allowed = " or ".join(map(str, self._target.weight_bits))
            raise UserError(f"{setting('weight_bits')} must be {allowed} for the {target} target")
        self._graph = _prepared(graph, weight_bits, feed)
        self._graph.excluded = excluded_names(exclude, [node.name for node in self._graph.nodes])
        tidy(self._graph)
        self._graph.excluded |= _beside_images(self._graph)
        if not find_layers(self._graph):
            raise UserError(f"{setting('exclude')} leaves no layer to quantize")

    def _bits(self, placer: Placer, placement: Placement) -> dict[str, int]:
        """The bits of each grid. A small layer that is too sensitive keeps its weights in float.

        The first, the last and the depthwise layers are small and sensitive, and never get 4 bits.
        """
        layers, bits = find_layers(self._graph, with_excluded=True), {}
        small = _SMALL_LAYER * sum(layer.weight.size for layer in layers)
        ends = (layers[0].name, *_last_layers(self._graph)) if len(layers) > 2 else ()
        wanted = {layer.name for layer in placer.layers}
        for layer in find_layers(self._graph):
            if layer.name in wanted - placement.layers and layer.weight.size < small:
                continue
            if layer.is_depthwise:
                bits[layer.name] = 8
            elif self._weight_bits == 8 or layer.name in ends:
                bits[layer.name] = self._target.dense_bits if layer.name in wanted else 8
            else:
                bits[layer.name] = self._weight_bits
        return bits

    def fit(
        self,
        sample: Sample,
        measure: Measure,
        world: World,
        progress: Progress,
        attempt: str = "full",
    ) -> Quantized:
        """Calibrate on ``sample(stream, indices)``, whose stream "plain" is not augmented.

        ``attempt`` names one of the ``EFFORTS``.
        Every rank must call this, and gets the same result.
        """
        graph, target = self._graph, self._target
        # If another exporter writes another graph, the fit starts again.
        structure = [(node.name, *node.input, *node.output) for node in graph.nodes]
        checksum = zlib.crc32(repr([*structure, *sorted(graph.excluded)]).encode())
        name = f"quantizer-own-{checksum:08x}" + f"-{attempt}" * (attempt != "full")
        state = DictState[Any](search={}, plan=None, layers=[])
        progress.track(name, state)
        release_freed_memory()
        calibration = Calibration(graph, sample, world, effort_of(attempt, self._weight_bits))
        placer = target.placer(graph, calibration.sizes)
        if not placer.layers:
            state["plan"] = {"stream_factors": {}, "grids": {}, "in_float": []}
        if state["plan"] is None:
            found = state["search"]
            planner = Planner(
                graph, placer, target, self._weight_bits, calibration, measure, progress, found
            )
            with progress.loop():
                state.update(plan=planner.plan(), search={})
                progress.safe_point(force=True)
        plan = state["plan"]
        sites, placement = placer.place().sites, placer.place(plan["in_float"])
        grids = {tensor: Grid(*one) for tensor, one in plan["grids"].items()}
        reference, quantized = quantize_activations(
            equalize_streams(graph, plan["stream_factors"]), placement, grids, target
        )
        bits = self._bits(placer, placement)
        weight_grids = fit_weights(
            quantized, reference, bits, calibration, state["layers"], name, progress
        )
        release_freed_memory()
        errors = inspection.layer_errors(quantized, reference, calibration)
        packed, result = quantize_weights(quantized, weight_grids, target), None
        with world.sync_errors(), error_context("the quantized model does not run"):
            if world.is_main:
                file = packed.model().SerializeToString()
                layers = find_layers(graph, with_excluded=True)
                inspection.check_file(file, graph, calibration, exact=target.dense_bits == 8)
                stored = {name: 4 if one == 4 else 8 for name, one in bits.items()}
                convolutions = [one.name for one in graph.nodes if one.op_type.startswith("Conv")]
                result = Quantized(
                    file,
                    {layer.node.input[1]: stored.get(layer.name, 32) for layer in layers},
                    inspection.float_operators(packed, calibration.float_tensors),
                    [sites[name].label for name in plan["in_float"]],
                    errors,
                    (len(placement.layers.intersection(convolutions)), len(convolutions)),
                )
        return broadcast_object(result, world.group)
