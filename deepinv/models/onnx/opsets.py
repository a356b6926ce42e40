"""Move an ONNX graph to another opset, the version of its operators.

ONNX's own converter goes up. It lacks most of the steps down, so those are taken here.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, defs, helper, inliner, numpy_helper, version_converter

from deepinv.errors import UserError

OLDEST = 13  # the first with a quantizer for each channel
# Without these a node does the same, except on an empty tensor or in an uneven split.
_DISPENSABLE = {"allowzero", "num_outputs"}


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """``graph``, and the branches and loop bodies in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def _standard_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in all_graphs(model.graph) for node in graph.node if not node.domain]


def _entry(model: ModelProto) -> Any:
    return next(one for one in model.opset_import if one.domain in ("", "ai.onnx"))


def opset_of(model: ModelProto) -> int:
    return _entry(model).version


def expanded(model: ModelProto, operators: Collection[str]) -> ModelProto:
    """With the ``operators`` that ONNX defines by simpler ones, such as Gelu, spelled out."""
    for names in (operators, ["CastLike"]):  # which most definitions use
        if any(node.op_type in names for node in _standard_nodes(model)):
            typed, chosen = onnx.shape_inference.infer_shapes(model), [("", k) for k in names]
            typed.graph.value_info.extend(  # which the inliner needs of constants too
                helper.make_tensor_value_info(one.name, one.data_type, one.dims)
                for one in typed.graph.initializer
            )
            model = inliner.inline_selected_functions(typed, chosen, inline_schema_functions=True)
    return model


def _constants(model: ModelProto) -> dict[str, Any]:
    values = {one.name: one for graph in all_graphs(model.graph) for one in graph.initializer}
    nodes = (node for node in _standard_nodes(model) if node.op_type == "Constant")
    return values | {
        node.output[0]: helper.get_attribute_value(node.attribute[0]) for node in nodes
    }


def _older(node: NodeProto, constants: dict[str, Any], now: int, then: int) -> NodeProto | None:
    """The ``node`` as opset ``then`` spells it, if it can."""
    if not defs.has(node.op_type, then):
        return None
    new, old = (defs.get_schema(node.op_type, version) for version in (now, then))
    if new.since_version == old.since_version:
        return node
    node = copy.deepcopy(node)
    while node.input and not node.input[-1]:
        node.input.pop()
    if "axes" in old.attributes and len(node.input) == 2 and node.input[1] in constants:
        axes = constants[node.input.pop()]
        axes = numpy_helper.to_array(axes) if isinstance(axes, onnx.TensorProto) else axes
        node.attribute.extend([helper.make_attribute("axes", np.ravel(axes))] if len(axes) else [])
    for option in [one for one in node.attribute if one.name not in old.attributes]:
        default, value = (
            new.attributes[option.name].default_value,
            helper.get_attribute_value(option),
        )
        is_default = default.type and helper.get_attribute_value(default) == value
        is_dense = option.name == "dilations" and set(value) == {1}
        if not (is_default or is_dense or option.name in _DISPENSABLE):
            return None
        node.attribute.remove(option)
    return node if len(node.input) <= old.max_input else None


def oldest_opset(model: ModelProto) -> int:
    """The oldest that has all of ``model``'s operators as they are used, from ``OLDEST`` on."""
    nodes, constants, now = _standard_nodes(model), _constants(model), opset_of(model)
    fits = (k for k in range(OLDEST, now) if all(_older(one, constants, now, k) for one in nodes))
    return next(fits, now)


def with_opset(model: ModelProto, version: int) -> ModelProto:
    """A copy at that opset, in the oldest file format that has it. Check that it does the same."""
    model, now = copy.deepcopy(model), opset_of(model)
    if now < version:
        model = version_converter.convert_version(model, version)
    elif now > version:
        used = {node.op_type for node in _standard_nodes(model)}
        newer = [one for one in used if not defs.has(one, version)]
        model = expanded(model, [*newer, "GroupNormalization"])  # whose meaning changed at 21
        constants = _constants(model)
        for node in _standard_nodes(model):
            if (older := _older(node, constants, now, version)) is None:
                raise UserError(f"opset {version} has no form of {describe(node)}")
            if older is not node:
                node.CopyFrom(older)
        _entry(model).version = version
    oldest = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(oldest, 8 if model.functions else 4)
    return model


def describe(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or node.output[0]}"
