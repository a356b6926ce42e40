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
_OLDEST_FORMAT = 4  # the first IR version in which weights need not be listed as inputs
_OLDEST_FORMAT_WITH_FUNCTIONS = 8
# Without these a node does the same, except on an empty tensor or in an uneven split.
_DISPENSABLE = {"allowzero", "num_outputs"}


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """``graph``, and the branches and loop bodies in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def describe(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or node.output[0]}"


def _standard_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in all_graphs(model.graph) for node in graph.node if not node.domain]


def _standard_opset(model: ModelProto) -> onnx.OperatorSetIdProto:
    return next(opset for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def opset_of(model: ModelProto) -> int:
    return _standard_opset(model).version


def _inlined(model: ModelProto, operators: Collection[str]) -> ModelProto:
    if not any(node.op_type in operators for node in _standard_nodes(model)):
        return model
    # The inliner needs the type of every tensor, and shape inference leaves out the constants.
    typed = onnx.shape_inference.infer_shapes(model)
    for constant in typed.graph.initializer:
        declaration = helper.make_tensor_value_info(
            constant.name, constant.data_type, constant.dims
        )
        typed.graph.value_info.append(declaration)
    functions = [("", operator) for operator in operators]
    return inliner.inline_selected_functions(typed, functions, inline_schema_functions=True)


def expanded(model: ModelProto, operators: Collection[str]) -> ModelProto:
    """``model`` with the ``operators`` that ONNX defines by simpler ones, as Gelu, spelled out."""
    model = _inlined(model, operators)
    return _inlined(model, ["CastLike"])  # which most definitions use


def _constants(model: ModelProto) -> dict[str, Any]:
    """The initializers, and the values of the Constant nodes, by name."""
    constants: dict[str, Any] = {}
    for graph in all_graphs(model.graph):
        constants.update((tensor.name, tensor) for tensor in graph.initializer)
    for node in _standard_nodes(model):
        if node.op_type == "Constant":
            constants[node.output[0]] = helper.get_attribute_value(node.attribute[0])
    return constants


def _move_axes_to_attribute(node: NodeProto, constants: dict[str, Any]) -> None:
    """Reductions took their axes as an attribute, before those became a second input."""
    if len(node.input) != 2 or node.input[1] not in constants:
        return
    axes = constants[node.input.pop()]
    if isinstance(axes, onnx.TensorProto):
        axes = numpy_helper.to_array(axes)
    if len(axes) > 0:
        node.attribute.append(helper.make_attribute("axes", np.ravel(axes)))


def _is_dispensable(attribute: onnx.AttributeProto, schema: defs.OpSchema) -> bool:
    """Whether a node does the same without this attribute."""
    value = helper.get_attribute_value(attribute)
    if attribute.name == "dilations":
        return set(value) == {1}
    default = schema.attributes[attribute.name].default_value
    has_default = default.type != onnx.AttributeProto.UNDEFINED
    is_default = has_default and helper.get_attribute_value(default) == value
    return is_default or attribute.name in _DISPENSABLE


def _older_form(
    node: NodeProto, constants: dict[str, Any], current: int, older: int
) -> NodeProto | None:
    """A ``node`` of the ``current`` opset as the ``older`` one spells it, if that can."""
    if not defs.has(node.op_type, older):
        return None
    current_schema = defs.get_schema(node.op_type, current)
    older_schema = defs.get_schema(node.op_type, older)
    if current_schema.since_version == older_schema.since_version:
        return node
    node = copy.deepcopy(node)
    while node.input and not node.input[-1]:  # optional inputs that it leaves out
        node.input.pop()
    if "axes" in older_schema.attributes:
        _move_axes_to_attribute(node, constants)
    for attribute in list(node.attribute):
        if attribute.name not in older_schema.attributes:
            if not _is_dispensable(attribute, current_schema):
                return None
            node.attribute.remove(attribute)
    return node if len(node.input) <= older_schema.max_input else None


def oldest_opset(model: ModelProto) -> int:
    """The oldest that has all of ``model``'s operators as they are used, from ``OLDEST`` on."""
    nodes = _standard_nodes(model)
    constants = _constants(model)
    current = opset_of(model)
    for older in range(OLDEST, current):
        if all(_older_form(node, constants, current, older) is not None for node in nodes):
            return older
    return current


def _downgraded(model: ModelProto, version: int) -> ModelProto:
    """``model`` at an older opset. It may be changed in place."""
    current = opset_of(model)
    used = {node.op_type for node in _standard_nodes(model)}
    too_new = [operator for operator in used if not defs.has(operator, version)]
    model = expanded(model, [*too_new, "GroupNormalization"])  # whose meaning changed at 21
    constants = _constants(model)
    for node in _standard_nodes(model):
        older_form = _older_form(node, constants, current, version)
        if older_form is None:
            raise UserError(f"opset {version} has no form of {describe(node)}")
        if older_form is not node:
            node.CopyFrom(older_form)
    _standard_opset(model).version = version
    return model


def with_opset(model: ModelProto, version: int) -> ModelProto:
    """A copy at that opset, in the oldest file format that has it.

    A node may change its meaning on the way down, so the caller compares the two models' outputs.
    """
    model = copy.deepcopy(model)
    if version > opset_of(model):
        model = version_converter.convert_version(model, version)
    elif version < opset_of(model):
        model = _downgraded(model, version)
    for_opsets = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    for_content = _OLDEST_FORMAT_WITH_FUNCTIONS if model.functions else _OLDEST_FORMAT
    model.ir_version = max(for_opsets, for_content)
    return model
