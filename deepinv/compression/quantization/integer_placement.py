"""Placements in which more than the layers compute in integers."""

from collections.abc import Collection

import onnx_ir as ir

from deepinv.compression.quantization.graph import escapes, names_of
from deepinv.compression.quantization.integer_forms import INTEGER_FORMS, activations, keeps_axes
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import (
    GRID_KEEPERS,
    INTEGER_OPERATORS,
    Interval,
    Placement,
    Placer,
    Site,
    after_rectifier,
    bounds_of,
    saturation,
)
from deepinv.compression.quantization.streams import restored_name

# The range of the grid on which integer kernels write these, whatever their inputs are.
_FIXED_RANGES = {
    "Sigmoid": (0, 255 / 256),
    "Softmax": (0, 255 / 256),
    "Tanh": (-1, 127 / 128),
    "HardSigmoid": (0, 1),
}
_SIGMOID_REACH = 6.25  # beyond it, a sigmoid is within half a step of that grid's ends
_SMALL_MAP = 14 * 14  # positions. Larger maps in float would not fit in a processor's cache
_MEANS = {"GlobalAveragePool", "ReduceMean"}


def _gate_range(gate: ir.Node) -> Interval:
    """The inputs that a gate in integers can tell apart, and zero."""
    if gate.op_type == "Sigmoid":
        return -_SIGMOID_REACH, _SIGMOID_REACH
    low, high = saturation(gate)
    return min(low, 0), max(high, 0)


class GatePlacer(Placer):
    """Also keeps in integers a sigmoid of a quantized tensor, and the product that it gates.

    So a SiLU, or a block that squeezes and excites, needs no conversion between its convolutions.
    """

    integer_operators = frozenset(
        {*INTEGER_OPERATORS, *_MEANS, "Concat", "LeakyRelu", "Mul", "Resize", "Sigmoid"}
    )
    integer_gates = frozenset({"Sigmoid"})
    _layers_with_integer_outputs = ("Conv", "ConvTranspose")

    def _result_site(self, node: ir.Node, output: ir.Value, axis: int) -> Site:
        return Site(
            label=f"output of {node.name}",
            axis=axis,
            is_shared=True,
            bounds=bounds_of(self._graph, output),
            fixed_range=_FIXED_RANGES.get(node.op_type) if output is node.outputs[0] else None,
        )

    def _restored_sites(self, gate: ir.Node) -> dict[str, Site]:
        """The site that the gate gets for its input if that lies in an equalised stream."""
        if gate.op_type not in self.integer_gates:
            return {}
        reach = _gate_range(gate)
        site = Site(
            f"input of {gate.name}", axis=1, is_shared=True, bounds=reach, fixed_range=reach
        )
        return {restored_name(gate): site}

    def _is_small_and_averaged(self, tensor: ir.Value) -> bool:
        """Whether it is a small map that is squeezed and excited.

        In float that is as fast as in equalised integers, and no photograph passes its range.
        """
        if self._sizes is None:
            return False
        means = [node.outputs[0] for node in tensor.consumers() if node.op_type in _MEANS]
        is_small = [self._sizes[tensor.name] <= _SMALL_MAP * self._sizes[x.name] for x in means]
        return len(tensor.consumers()) > 1 and any(is_small)

    def _needs_site(self, node: ir.Node, output: ir.Value, sites: dict[str, Site]) -> bool:
        """Whether it is a gate or a product whose result other integer kernels may read."""
        if output.name not in self._before_layers or output.name in self._before_normalizations:
            return False
        if output.name in self._before_excluded or escapes(output):
            return False
        if node.op_type == "Sigmoid":
            products = output.consumers()
            if any(self._is_small_and_averaged(product.outputs[0]) for product in products):
                return False
            factors = [name for product in products for name in names_of(product.inputs)]
            are_quantized = all(name == output.name or _is_shared(name, sites) for name in factors)
            return are_quantized and all(product.op_type == "Mul" for product in products)
        return node.op_type in ("Mul", "LeakyRelu")

    def _add_integer_results(self, sites: dict[str, Site], in_float: Collection[str]) -> None:
        for node in self._graph.nodes:
            inputs, output = names_of(node.inputs), after_rectifier(node.outputs[0])
            operands = inputs[:1] if node.op_type in ("ReduceMean", "Resize") else inputs
            reads_integers = all(_is_shared(name, sites) for name in operands)
            if node.op_type not in self.integer_operators or not reads_integers:
                continue
            restored = self._restored_sites(node)
            if node.name in self._graph.excluded or {output.name, *restored} & set(in_float):
                continue
            if output.name in sites:
                sites[output.name] = sites[output.name]._replace(is_shared=True)
            elif self._needs_site(node, output, sites):
                sites[output.name] = self._result_site(node, output, sites[operands[0]].axis)
                sites.update(restored)
                _narrow_to_gate(node, sites)
            if node.op_type == "Mul" and output.name in sites:
                for name in (*operands, output.name):
                    sites[name] = sites[name]._replace(is_gated=True)

    def _in_order(self, sites: dict[str, Site]) -> dict[str, Site]:
        """``sites`` in the order of execution."""
        names = list(self._graph.inputs)
        for node in self._graph.nodes:
            names += [restored_name(node), *names_of(node.outputs)]
        return {name: sites[name] for name in names if name in sites}

    def place(self, in_float: Collection[str] = ()) -> Placement:
        sites, layers = super().place(in_float)
        return Placement(self._in_order(sites), layers)


def _narrow_to_gate(node: ir.Node, sites: dict[str, Site]) -> None:
    """If it is a sigmoid that bounds its input, narrow those bounds to its reach in integers."""
    if node.op_type != "Sigmoid":
        return
    name = node.inputs[0].name
    bounds = zip(sites[name].bounds, saturation(node), _gate_range(node), strict=True)
    low, high = (reach if bound == in_float else bound for bound, in_float, reach in bounds)
    sites[name] = sites[name]._replace(bounds=(low, high))


def _is_shared(name: str, sites: dict[str, Site]) -> bool:
    return name in sites and sites[name].is_shared


class IntegerPlacer(GatePlacer):
    """Quantizes every activation of a graph that ``integer_forms.prepare`` has rewritten."""

    integer_operators = INTEGER_FORMS
    integer_gates = frozenset({"Sigmoid", "HardSigmoid"})

    def _axis(self, node: ir.Node, sites: dict[str, Site], layer: Layer | None) -> int:
        """The axis of channels in the node's output."""
        if layer is not None:
            return layer.channel_axis
        axes = [sites[name].axis for name in names_of(node.inputs) if name in sites]
        return 1 if 1 in axes and keeps_axes(node) else -1

    def place(self, in_float: Collection[str] = ()) -> Placement:
        graph, layer_of = self._graph, {layer.node: layer for layer in self.layers}
        quantized = activations(graph).difference(graph.outputs)
        sites = {}
        if graph.image_input in quantized:
            bounds = bounds_of(graph, graph.tensors()[graph.image_input])
            sites[graph.image_input] = Site("images", axis=1, is_shared=True, bounds=bounds)
        fused = set()  # the biases and rectifiers that the kernels before them compute
        for node in graph.nodes:
            if node in fused or node.outputs[0].name not in quantized:
                continue
            layer = layer_of.get(node)
            outputs = list(layer.last_node.outputs if layer else node.outputs)
            fused.add(outputs[0].producer())
            if node.op_type not in (*GRID_KEEPERS, "Cast", "Relu", "Clip"):
                outputs = [after_rectifier(outputs[0])]
                fused.add(outputs[0].producer())
            sites.update(self._restored_sites(node))
            _narrow_to_gate(node, sites)
            for output in outputs:
                sites[output.name] = self._result_site(node, output, self._axis(node, sites, layer))
        for layer in self.layers:
            sites[layer.input] = sites[layer.input]._replace(
                axis=layer.channel_axis, fixed_range=None
            )
        return Placement(sites, {layer.name for layer in self.layers})
