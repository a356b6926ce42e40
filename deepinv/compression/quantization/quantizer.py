"""Post-training quantization (PTQ) of a float ONNX graph."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.quantization import inspection, integer_forms
from deepinv.compression.quantization.calibration import Calibration, Sample
from deepinv.compression.quantization.damage import Measure
from deepinv.compression.quantization.duration import quantization_seconds
from deepinv.compression.quantization.effort import effort_of
from deepinv.compression.quantization.graph import Graph, names_of, names_read_by
from deepinv.compression.quantization.layers import CONVOLUTIONS, find_layers, normalize_layers
from deepinv.compression.quantization.placement import Placement, Placer
from deepinv.compression.quantization.planning import ActivationPlan, Planner
from deepinv.compression.quantization.qdq import equalize_for, insert_quantizers, quantize_weights
from deepinv.compression.quantization.ranges import fixed_grids
from deepinv.compression.quantization.rewrites import fuse_operators
from deepinv.compression.quantization.streams import equalize_streams
from deepinv.compression.quantization.targets import TARGETS
from deepinv.compression.quantization.targets.rules import Target
from deepinv.compression.quantization.weights import fit_weights
from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context, setting
from deepinv.execution.allocator import release_freed_memory
from deepinv.execution.progress import Progress
from deepinv.execution.state import DictState, State
from deepinv.models.onnx.export import simplify
from deepinv.models.onnx.opsets import OLDEST, opset_of
from deepinv.models.onnx.runtime import Feed

_OLDEST_OPSETS = {8: OLDEST, 4: 21}  # by the weights' bits
_SMALL_LAYER_SHARE = 0.01  # as a share of all weights
_QUANTIZED_OPERATORS = {
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinearConv",
}


class Quantized(NamedTuple):
    """A serialised QDQ model, and what was done to make it."""

    file: bytes
    layer_bits: dict[str, int]  # the width in which each weight is stored
    float_operators: dict[str, str]  # the type of each node that computes in float
    float_tensors: list[str]  # the activations that were too sensitive to quantize
    layer_errors: dict[str, float]  # the relative error of each layer's output
    convolutions: tuple[int, int]  # how many have quantized inputs and weights, and of how many


def checked_target(name: str, weight_bits: int, *, integer_only: bool = False) -> Target:
    """The rules for these settings, or a ``UserError`` if they do not go together."""
    if name not in TARGETS:
        raise UserError(f"{setting('target')} must be one of {', '.join(TARGETS)}, not {name}")
    target = TARGETS[name]
    if weight_bits not in target.weight_bits:
        allowed = " or ".join(map(str, target.weight_bits))
        raise UserError(f"{setting('weight_bits')} must be {allowed} for the {name} target")
    if not integer_only:
        return target
    if not target.offers_integer_only:
        offering = [other for other, rules in TARGETS.items() if rules.offers_integer_only]
        raise UserError(
            f"{setting('integer_only')} needs {setting('target')} to be {' or '.join(offering)}. "
            f"The {name} target leaves in float what its runtime computes best that way"
        )
    return target.in_integers_only()


def _checked_graph(model: onnx.ModelProto, oldest_opset: int, feed: Feed | None) -> Graph:
    """``model`` simplified and with normalised layers, or a ``UserError`` if it is unsuitable."""
    if any(node.op_type in _QUANTIZED_OPERATORS for node in model.graph.node):
        raise UserError("the graph is already quantized")
    opset = max(opset_of(model), oldest_opset)
    graph = Graph.of(simplify(model, opset), feed)
    normalize_layers(graph)
    layers = find_layers(graph)
    if not layers:
        raise UserError("the graph has no convolution or linear layer with float32 weights")
    for layer in layers:
        if not layer.matrix().isfinite().all():
            raise UserError(f"the weights of {layer.name} are not finite")
    return graph


def _nodes_independent_of_images(graph: Graph) -> set[str]:
    """The nodes that depend only on other inputs. Those have one value, which gives no range."""
    from_images = {graph.image_input}
    independent = set()
    for node in graph.nodes:
        if from_images.intersection(names_read_by(node)):
            from_images.update(names_of(node.outputs))
        else:
            independent.add(node.name)
    return independent


def _first_and_last_layers(graph: Graph) -> set[str]:
    """The first layer, and the last before each output. Empty if there are only one or two."""
    layers = find_layers(graph, with_excluded=True)
    if len(layers) <= 2:
        return set()
    index_of = {layer.node: index for index, layer in enumerate(layers)}
    last_before: dict[str, int] = {}  # for each tensor, the index of the last layer that it needs
    for node in graph.nodes:
        if node in index_of:
            last = index_of[node]
        else:
            last = max((last_before.get(name, 0) for name in names_read_by(node)), default=0)
        last_before.update(dict.fromkeys(names_of(node.outputs), last))
    ends = [0, *(last_before.get(output, 0) for output in graph.outputs)]
    return {layers[index].name for index in ends}


def _state_name(graph: Graph, attempt: str) -> str:
    """The fit's name in a checkpoint. It hashes the graph, so a changed one is fitted anew."""

    def connections(node: ir.Node) -> tuple[str, ...]:
        tensors = (*node.inputs, *node.outputs)
        return node.name, *("" if tensor is None else tensor.name for tensor in tensors)

    structure = [*map(connections, graph.nodes), *sorted(graph.excluded)]
    name = f"quantizer-own-{zlib.crc32(repr(structure).encode()):08x}"
    return name if attempt == "full" else f"{name}-{attempt}"


def _stored_bits(graph: Graph, grid_bits: Mapping[str, int]) -> dict[str, int]:
    """The width in which each weight is stored. A grid of 7 bits takes 8."""
    stored = {}
    for layer in find_layers(graph, with_excluded=True):
        if layer.name not in grid_bits:
            stored[layer.weight_name] = 32
        else:
            stored[layer.weight_name] = 4 if grid_bits[layer.name] == 4 else 8
    return stored


def _count_convolutions(graph: Graph, placement: Placement) -> tuple[int, int]:
    """The number of convolutions with quantized inputs, and the number of all."""
    names = [node.name for node in graph.nodes if node.op_type in CONVOLUTIONS]
    return len(placement.layers.intersection(names)), len(names)


class Quantizer:
    """Quantizes one graph. An unsuitable graph is refused at once, before images are made for it.

    The nodes that a glob in ``exclude`` covers keep their weights, and read float tensors.
    """

    def __init__(
        self,
        graph: onnx.ModelProto,
        *,
        weight_bits: int,
        target: str,
        integer_only: bool = False,
        exclude: Sequence[str] = (),
        feed: Feed | None = None,
    ) -> None:
        self._weight_bits = weight_bits
        self._target = checked_target(target, weight_bits, integer_only=integer_only)
        oldest_opset = max(self._target.oldest_opset, _OLDEST_OPSETS[weight_bits])
        self._graph = _checked_graph(graph, oldest_opset, feed)
        self._graph.excluded = excluded_names(exclude, [node.name for node in self._graph.nodes])
        fuse_operators(self._graph)
        if integer_only:
            integer_forms.prepare(self._graph)
        self._graph.excluded |= _nodes_independent_of_images(self._graph)
        if not find_layers(self._graph):
            raise UserError(f"{setting('exclude')} leaves no layer to quantize")

    def _grid_bits(self, placer: Placer, placement: Placement) -> dict[str, int]:
        """The bits of each layer's weights. A small layer that is too sensitive stays in float.

        The first, the last and the depthwise layers are small and sensitive, and never get 4 bits.
        """
        graph = self._graph
        weight_count = sum(layer.weight.size for layer in find_layers(graph, with_excluded=True))
        meant_for_integers = {layer.name for layer in placer.layers}
        too_sensitive = meant_for_integers - placement.layers
        ends = _first_and_last_layers(graph)
        bits = {}
        for layer in find_layers(graph):
            is_small = layer.weight.size < _SMALL_LAYER_SHARE * weight_count
            if layer.name in too_sensitive and is_small:
                continue
            if self._weight_bits == 4 and not layer.is_depthwise and layer.name not in ends:
                bits[layer.name] = 4
            elif layer.name in meant_for_integers and not layer.is_depthwise:
                bits[layer.name] = self._target.dense_bits
            else:
                bits[layer.name] = 8
        return bits

    def _plan(
        self,
        placer: Placer,
        calibration: Calibration,
        measure: Measure,
        progress: Progress,
        state: State,
    ) -> ActivationPlan:
        """The plan that ``state`` has saved, or else a new one, which it then saves."""
        if not placer.layers:
            state["plan"] = ActivationPlan(stream_factors={}, grids={}, in_float=[])._asdict()
        if state["plan"] is None:
            planner = Planner(
                self._graph,
                placer=placer,
                target=self._target,
                weight_bits=self._weight_bits,
                calibration=calibration,
                measure=measure,
                progress=progress,
                saved=state["search"],
            )
            with progress.loop():
                state.update(plan=planner.plan()._asdict(), search={})
                progress.safe_point(force=True)
        return ActivationPlan.from_state(state["plan"])

    @property
    def has_depthwise_layers(self) -> bool:
        return any(layer.is_depthwise for layer in find_layers(self._graph))

    def seconds(self, sample: Sample, world: World, attempt: str) -> float:
        """About how long ``fit`` will take. It does not communicate."""
        calibration = Calibration(self._graph, sample, world, effort_of(attempt, self._weight_bits))
        return quantization_seconds(self._graph, calibration)

    def fit(
        self,
        sample: Sample,
        measure: Measure,
        world: World,
        progress: Progress,
        attempt: str = "full",
    ) -> Quantized:
        """Calibrate on ``sample(stream, indices)``, whose stream "plain" is not augmented.

        ``attempt`` names one of the ``EFFORTS``. Every rank must call this, and gets the same file.
        """
        graph, target = self._graph, self._target
        state_name = _state_name(graph, attempt)
        state = DictState[Any](search={}, plan=None, layers=[])
        progress.track(state_name, state)
        release_freed_memory()

        calibration = Calibration(graph, sample, world, effort_of(attempt, self._weight_bits))
        placer = target.placer(graph, calibration.sizes)
        plan = self._plan(placer, calibration, measure, progress, state)
        placement = placer.place(plan.in_float)
        # The reference has the float graph's function, and the quantized graph's channels.
        reference = equalize_streams(graph, plan.stream_factors, placer.integer_gates)
        reference = equalize_for(reference, placement, plan.grids)
        quantized = reference.copy()
        insert_quantizers(quantized, placement, plan.grids, target)

        bits = self._grid_bits(placer, placement)
        weight_grids = fit_weights(
            quantized,
            reference,
            bits=bits,
            calibration=calibration,
            progress=progress,
            finished=state["layers"],
            blob_prefix=state_name,
        )
        release_freed_memory()
        layer_errors = inspection.layer_errors(quantized, reference, calibration)
        # These add next to no error, so no trial and no fit has spent time on them.
        insert_quantizers(quantized, placement, fixed_grids(placement.sites), target)
        if target.is_integer_only:
            integer_forms.quantize_operands(quantized)
        packed = quantize_weights(quantized, weight_grids, target)

        result = None
        with world.sync_errors(), error_context("the quantized model does not run"):
            if world.is_main:
                file = packed.model().SerializeToString()
                if not target.writes_tflite:
                    inspection.check_file(file, graph, calibration, exact=target.overflows_on_x86)
                all_sites = placer.place().sites
                result = Quantized(
                    file=file,
                    layer_bits=_stored_bits(graph, bits),
                    float_operators=inspection.float_operators(
                        packed, calibration.float_tensors, placer.integer_operators
                    ),
                    float_tensors=[all_sites[name].label for name in plan.in_float],
                    layer_errors=layer_errors,
                    convolutions=_count_convolutions(graph, placement),
                )
        return broadcast_object(result, world.group)
