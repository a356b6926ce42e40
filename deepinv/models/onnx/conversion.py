"""A differentiable PyTorch twin of an ONNX graph, through onnx2torch, and its check."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.errors import UserError, error_context, is_out_of_memory
from deepinv.execution.precision import exact_fp32
from deepinv.imports import import_optional
from deepinv.models.onnx.export import fold_constants
from deepinv.models.onnx.opsets import OLDEST, describe, expanded, opset_of, with_opset
from deepinv.models.onnx.runtime import (
    BatchAxes,
    Feed,
    Level,
    OnnxModule,
    in_batches,
    open_session,
    true_inputs,
)
from deepinv.models.outputs.channels import channel_error
from deepinv.modules.copies import recording_outputs
from deepinv.modules.outputs import tensors_of

_NEWEST = 17  # that onnx2torch knows
_LARGEST_ERROR = 0.05  # as a share of what differs between images of noise, which is little


@contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """Go on after a fault of the twin, which may be of any type. A lack of memory is none."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


class _SamePadding:
    """A forward pre-hook that pads as ``auto_pad`` does, which depends on the image's size."""

    def __init__(self, is_upper: bool) -> None:
        self.is_upper = is_upper

    def __call__(self, layer: Any, inputs: tuple[Tensor]) -> Tensor:
        x, pads = inputs[0], list[int]()
        settings = np.broadcast(x.shape[2:], layer.kernel_size, layer.stride, layer.dilation)
        for size, kernel, stride, dilation in settings:
            total = int(max((kernel - 1) * dilation - (size - 1) % stride, 0))
            pads[:0] = (total // 2, total - total // 2)[:: 1 if self.is_upper else -1]
        return F.pad(x, pads, value=0 if hasattr(layer, "weight") else -torch.inf)


class _PRelu(nn.Module):
    """onnx2torch's own selects by a mask, which is slow, and fails under autocast."""

    def forward(self, x: Tensor, slope: Tensor) -> Tensor:
        slope = slope.to(x.dtype)
        if x.ndim == 4 and slope.shape[-3:] == (x.shape[1], 1, 1):
            return F.prelu(x, slope.flatten())
        return torch.where(x < 0, slope * x, x)


def _respell(model: ModelProto) -> dict[str, _SamePadding]:
    """Avoid the forms that onnx2torch lacks. Gives the padding that is owed, by output."""
    paddings, graph = {}, model.graph
    for node in graph.node:
        for option in list(node.attribute) if node.op_type in ("Conv", "MaxPool") else ():
            if option.name == "auto_pad" and option.s.startswith(b"SAME"):
                paddings[node.output[0]] = _SamePadding(option.s == b"SAME_UPPER")
                node.attribute.remove(option)
        for option in node.attribute:
            if option.name == "allowzero":  # which matters only for an empty tensor
                option.i = 0
        for index, name in enumerate(node.input) if node.op_type == "Clip" else ():
            if not name:
                node.input[index] = f"{node.output[0]}/bound_{index}"
                bound = np.array(-np.inf if index == 1 else np.inf, np.float32)
                graph.initializer.append(numpy_helper.from_array(bound, node.input[index]))
    return paddings


def _converted(model: ModelProto) -> tuple[nn.Module, ModelProto]:
    """The module, and the graph whose nodes its layers are."""
    onnx2torch = import_optional("onnx2torch")
    version = min(max(opset_of(model), OLDEST), _NEWEST)
    model, unknown = with_opset(model, version), set()
    for node in model.graph.node:
        try:
            onnx2torch.node_converters.get_converter(node.op_type, version, node.domain)
        except NotImplementedError:
            unknown.add(node.op_type)
    model = expanded(model, unknown) if unknown else model
    spelled = copy.deepcopy(model)
    paddings = _respell(spelled)
    try:
        module = onnx2torch.convert(spelled, attach_onnx_mapping=True)
    except Exception:
        graph = onnx2torch.onnx_graph.OnnxGraph(onnx.shape_inference.infer_shapes(spelled).graph)
        for node, twin in zip(spelled.graph.node, graph.nodes.values(), strict=True):
            with error_context(f"onnx2torch cannot convert {describe(node)}"):
                find = onnx2torch.node_converters.get_converter
                find(node.op_type, version, node.domain)(twin, graph)
        raise
    for name, layer in list(module.named_children()):
        if isinstance(layer, onnx2torch.node_converters.activations.OnnxPReLU):
            module.add_module(name, _PRelu())
            module.get_submodule(name).onnx_mapping = layer.onnx_mapping
    for output, layer in _layers(module).items():
        if output in paddings:
            layer.register_forward_pre_hook(paddings[output])
    return module.eval().requires_grad_(False), model


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    """By the name of their node's first output."""
    layers: list[Any] = [child for child in module.children() if hasattr(child, "onnx_mapping")]
    return {layer.onnx_mapping.outputs[0]: layer for layer in layers}


def convert(model: ModelProto) -> tuple[nn.Module, ModelProto]:
    """The graph as it is if that converts, so that layers keep their names, or else folded."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with _unless_out_of_memory():  # if the folded graph fails too, that error names the node
            return _converted(model)
        folded = fold_constants(with_opset(model, max(opset_of(model), OLDEST)), with_norms=False)
        for index, node in enumerate(folded.graph.node):  # onnx2torch's own names can clash
            node.name = f"{node.name or node.op_type}:{index}"
        return _converted(folded)


def call(
    module: nn.Module,
    inputs: Sequence[str],
    feed: Feed,
    images: Tensor,
    size: int,
    axes: BatchAxes | None = None,
) -> Any:
    """The converted ``module``'s outputs, in batches of ``size``. It takes ``inputs`` in order."""

    def run(batch: Tensor) -> list[Tensor]:
        others = {k: torch.from_numpy(x) for k, x in feed.other_values(len(batch)).items()}
        values = {
            k: x.to(batch if x.is_floating_point() else batch.device) for k, x in others.items()
        }
        return tensors_of(module(*(values.get(name, batch) for name in inputs)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="onnx2torch")
        return in_batches(run, images, size, axes)


def _check_nodes(module: nn.Module, model: ModelProto, feed: Feed, x: Tensor) -> None:
    """Node by node, since on noise the outputs may be too faint to show a fault."""
    inputs, layers = [value.name for value in true_inputs(model.graph)], _layers(module)
    with recording_outputs(layers) as recorded, _unless_out_of_memory():
        call(module, inputs, feed, x, 0)  # the node that fails has no record, and is named below
    probe = copy.deepcopy(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, layers))
    values = open_session(probe.SerializeToString(), Level.ORT_DISABLE_ALL).run(None, feed(x))
    nodes = {node.output[0]: node for node in model.graph.node}
    for name, value in zip(layers, values, strict=True):
        if name in recorded:
            pair = tensors_of(recorded[name])[0], torch.as_tensor(value)
            found, true = (y.cpu().float().nan_to_num(0, 0, 0).flatten() for y in pair)
            limit = 0.01 * true.norm() + 1e-5 * len(true) ** 0.5
            if found.shape == true.shape and (found - true).norm() <= limit:
                continue
        raise UserError(f"onnx2torch does not reproduce {describe(nodes[name])}")


@exact_fp32()
def checked_batch(module: nn.Module, model: ModelProto, runtime: OnnxModule, x: Tensor) -> int:
    """The batch size at which ``module`` gives ONNX Runtime's outputs, or 0 for any.

    If there is none, the error names the first node at fault.
    """
    inputs, feed = [value.name for value in true_inputs(model.graph)], runtime.feed
    with torch.no_grad():
        _check_nodes(module, model, feed, x[[0] * (feed.batch or 1)])
        expected = tensors_of(runtime(x))
        for size in (0, feed.batch or 1):  # a reshape may assume the file's own batch
            with _unless_out_of_memory():
                outputs = tensors_of(call(module, inputs, feed, x, size, runtime.axes))
                if channel_error(outputs, expected) < _LARGEST_ERROR:
                    return size
    raise UserError("onnx2torch does not reproduce its outputs")


@torch.no_grad()
def takes_autocast(run: Callable[[Tensor], Any], x: Tensor) -> bool:
    """Whether a twin can ``run`` in mixed precision. Some of onnx2torch's layers cannot."""
    with _unless_out_of_memory(), torch.autocast(x.device.type):
        run(x)
        return True
    return False
