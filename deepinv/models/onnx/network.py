"""An ONNX file as a PyTorch module with gradients, through onnx2torch."""

import copy
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import UserError
from deepinv.execution.precision import exact_fp32
from deepinv.imports import import_optional
from deepinv.models.onnx.export import OnnxModule
from deepinv.modules.outputs import tensors_of

_OLDEST_OPSET = 13


def _opset(model: onnx.ModelProto) -> Any:
    return next(one for one in model.opset_import if one.domain in ("", "ai.onnx"))


def _only_input(model: onnx.ModelProto) -> list[int]:
    """The shape of the one input that is no weight, with 0 for a free axis."""
    weights = {one.name for one in model.graph.initializer}
    inputs = [one for one in model.graph.input if one.name not in weights]
    if len(inputs) != 1:
        raise UserError(
            f"it has the inputs {[one.name for one in inputs]}, not one batch of images"
        )
    kind = inputs[0].type.tensor_type
    if kind.elem_type != onnx.TensorProto.FLOAT or len(kind.shape.dim) != 4:
        raise UserError(f"its input {inputs[0].name} is not a float32 tensor with 4 axes")
    return [max(axis.dim_value, 0) for axis in kind.shape.dim]


def _in_older_form(model: onnx.ModelProto) -> None:
    """Move the ``axes`` of reductions back into attributes, where the converter expects them."""
    constants = {one.name: one for one in model.graph.initializer}
    constants |= {
        n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"
    }
    for node in model.graph.node:
        is_moved = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if is_moved and len(node.input) > 1 and node.input[1] in constants:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).flatten().tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
        for option in list(node.attribute):
            if node.op_type == "Reshape" and option.name == "allowzero":
                node.attribute.remove(option)


def _convert(model: onnx.ModelProto) -> nn.Module:
    onnx2torch = import_optional("onnx2torch")
    model = copy.deepcopy(model)
    if _opset(model).version < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    # Later opsets mostly add data types. The check against ONNX Runtime finds where they did more.
    _opset(model).version = min(_opset(model).version, 17)
    _in_older_form(model)
    unknown = set()
    for node in model.graph.node:
        try:
            onnx2torch.node_converters.get_converter(
                node.op_type, _opset(model).version, node.domain
            )
        except NotImplementedError:
            unknown.add(node.op_type)
    if unknown:
        raise UserError(f"onnx2torch cannot convert the operator(s) {', '.join(sorted(unknown))}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return onnx2torch.convert(model).eval()


class OnnxNetwork(nn.Module):
    """An ONNX file as a differentiable module.

    Takes NCHW batches of any size, whatever the layout and batch size of the ``file``.

    Its first call checks it against ONNX Runtime.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = onnx.load(path)
        self.file: bytes = model.SerializeToString()
        batch, *shape = _only_input(model)
        self.is_nhwc = shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)
        size = [shape[2], *shape[:2]] if self.is_nhwc else shape
        self.input_size = tuple(size) if all(size) else None
        if batch > 1:
            raise UserError(
                f"its batch is fixed at {batch}. Export it with a batch of 1, or a free one"
            )
        self.graph, self.takes_batches, self._is_checked = _convert(model), True, False
        self.graph.requires_grad_(False)

    def as_input(self, images: Tensor) -> Tensor:
        """NCHW ``images`` in the layout of the file."""
        return images.permute(0, 2, 3, 1) if self.is_nhwc else images

    def _run(self, x: Tensor) -> Any:
        if self.takes_batches:
            return self.graph(x)
        columns = zip(*(tensors_of(self.graph(one)) for one in x.split(1)), strict=True)
        outputs = tuple(torch.cat([torch.atleast_1d(one) for one in parts]) for parts in columns)
        return outputs if len(outputs) > 1 else outputs[0]

    @torch.no_grad()
    @exact_fp32()
    def _check(self, like: Tensor) -> None:
        """Find whether whole batches give ONNX Runtime's result, or only single images do."""
        x = torch.randn(3, *like.shape[1:], generator=torch.Generator().manual_seed(0))
        x = x * like.float().std().cpu() + like.float().mean().cpu()
        expected, x = tensors_of(OnnxModule(self.file)(x)), x.to(like)

        def error() -> float:
            pairs = list(zip(tensors_of(self._run(x)), expected, strict=True))
            if any(a.shape != b.shape for a, b in pairs):
                return torch.inf
            gaps = [(a.cpu().double() - b).norm() / (b.double().norm() + 1e-9) for a, b in pairs]
            return float(torch.stack(gaps).nan_to_num(torch.inf).max())

        with suppress(RuntimeError, ValueError, IndexError):  # a reshape that assumes one image
            self._is_checked = error() < 5e-3
        if not self._is_checked:
            self.takes_batches = False
            if (gap := error()) >= 5e-3:
                raise UserError(f"converted to PyTorch, it differs from ONNX Runtime by {gap:.1%}")
            self._is_checked = True

    def forward(self, images: Tensor) -> Any:
        x = self.as_input(images)
        if not self._is_checked:
            self._check(x)
        return self._run(x)
