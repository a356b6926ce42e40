"""Float ONNX graphs, exported from PyTorch or tidied from a file, and ONNX Runtime to run them.

This is the one module that imports ONNX Runtime, whose telemetry must be off before it loads.
"""

import copy
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import version_converter
from torch import Tensor, nn

from deepinv.errors import UserError, error_context
from deepinv.files import temporary_folder
from deepinv.models.program import quiet_exporter
from deepinv.modules.copies import portable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

OPSET, _IR_VERSION = 21, 10  # the first with 4-bit types
# The folders of an absolute path. Labels such as /m/01g317 are none.
_FOLDERS = re.compile(r"""(?<![\w:/.])(/[^\s/'"]{3,}|[A-Za-z]:|\\\\\w+)[/\\]([^\n/\\'",]*[/\\])*""")
Level = onnxruntime.GraphOptimizationLevel


def open_session(
    file: bytes,
    level: Any = Level.ORT_ENABLE_ALL,
    *,
    simulate: bool = False,
    save_as: Path | None = None,
) -> Any:
    """A session on the CPU. To ``simulate``, it fuses no quantizers, and hoards no memory."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    options.enable_cpu_mem_arena = not simulate
    options.optimized_model_filepath = str(save_as or "")
    # In a saved graph, this fusion would wrap a transformer's linear layers in reshapes.
    disabled = ["MatMulAddFusion"] if save_as and level == Level.ORT_ENABLE_BASIC else []
    return onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )


class OnnxModule(nn.Module):
    """An ONNX model of one input, on the CPU, as a module that takes any number of images."""

    def __init__(self, file: bytes, level: Any = Level.ORT_ENABLE_ALL) -> None:
        super().__init__()
        self.file, self.session = file, open_session(file, level)
        inputs = self.session.get_inputs()
        if len(inputs) != 1:
            raise UserError(f"the graph has {len(inputs)} inputs, not one")
        self._input, batch = inputs[0].name, next(iter(inputs[0].shape), None)
        self._fixed_batch = batch if isinstance(batch, int) and batch > 0 else None

    def _run(self, images: Tensor) -> list[Tensor]:
        missing = (self._fixed_batch or len(images)) - len(images)
        padded = torch.cat((images, images[[0] * missing])) if missing else images
        outputs = self.session.run(None, {self._input: padded.contiguous().numpy()})
        return [torch.from_numpy(one[: len(images)] if missing else one) for one in outputs]

    def forward(self, images: Tensor) -> Any:
        """A tensor if the graph has one output, and otherwise a tuple."""
        batches = images.detach().float().cpu().split(self._fixed_batch or len(images))
        outputs = [
            (parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(parts))).to(images.device)
            for parts in zip(*map(self._run, batches), strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_graphs(attribute.g)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy at ``OPSET`` or later, in which no initializer can be overridden as an input."""
    model = copy.deepcopy(model)
    constants = {one.name for one in model.graph.initializer}
    inputs = [one for one in model.graph.input if one.name not in constants]
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if any(one.domain in ("", "ai.onnx") and one.version < OPSET for one in model.opset_import):
        return version_converter.convert_version(model, OPSET)
    return model


def _drop_notes(part: Any) -> None:
    for field, value in part.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            for one in [value] if hasattr(value, "ListFields") else value:
                _drop_notes(one)


def _clean(model: onnx.ModelProto) -> None:
    """Drop unused opset domains, and the notes in which exporters leave stack traces and paths.

    The model's own metadata may hold class names that a deployment reads, so it only loses paths.
    """
    domains = {"", *(node.domain for graph in _all_graphs(model.graph) for node in graph.node)}
    opsets = [one for one in model.opset_import if one.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    for part in (model.graph, *model.functions):
        _drop_notes(part)
    if model.doc_string:
        model.doc_string = _FOLDERS.sub("", model.doc_string)
    for entry in model.metadata_props:
        entry.value = _FOLDERS.sub("", entry.value)


def simplify(graph: onnx.ModelProto) -> onnx.ModelProto:
    """``graph`` at opset 21, with BatchNorm and constants folded, and its inputs and outputs."""
    with error_context("the ONNX graph cannot be loaded"), temporary_folder() as folder:
        upgraded, path = _upgraded(graph), folder / "folded.onnx"
        # The basic level keeps to standard operators.
        open_session(upgraded.SerializeToString(), Level.ORT_ENABLE_BASIC, save_as=path)
        folded = onnx.load(path)
    declared = {one.name: one for one in graph.graph.output}
    for output in folded.graph.output:
        output.CopyFrom(declared[output.name])
    _clean(folded)
    return folded


def _name_layers(graph: onnx.GraphProto) -> None:
    """Call each convolution and matrix product by the path of the module that ran it."""
    calls: Counter[str] = Counter()
    for node in graph.node:
        notes = {one.key: one.value for one in node.metadata_props}
        scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and len(scopes) > 2:
            weight = node.input[1]  # a folded convolution has the scope of its BatchNorm
            path = weight.removesuffix(".weight") if weight.endswith(".weight") else scopes[-2]
            calls[path] += 1
            node.name = path if calls[path] == 1 else f"{path}#{calls[path]}"


def _name_weights(graph: onnx.GraphProto) -> None:
    """Call the transposed weights of linear layers, which the exporter numbers, by their layer."""
    constants = {one.name: one for one in graph.initializer}
    uses = Counter(k for one in _all_graphs(graph) for node in one.node for k in node.input)
    for node in graph.node:
        old, new = node.input[-1] if node.op_type == "MatMul" else "", f"{node.name}.weight"
        if old in constants and uses[old] == 1 and new not in uses:
            constants[old].name = node.input[-1] = new


def _name_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """The exporter would let a name such as ``mean`` clash with that of an inner tensor."""
    new = {name: f"{name}/inner" for name in names}
    new |= {one.name: name for one, name in zip(graph.output, names, strict=False)}
    for part in _all_graphs(graph):
        for value in (*part.output, *part.value_info, *part.initializer):
            value.name = new.get(value.name, value.name)
        for tensors in (one for node in part.node for one in (node.input, node.output)):
            tensors[:] = [new.get(name, name) for name in tensors]


def _export(
    model: nn.Module, images: Tensor, output_names: Sequence[str], is_dynamic: bool
) -> onnx.ModelProto:
    with quiet_exporter():
        try:
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=[f"{name}/output" for name in output_names],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # its own text is a page of advice
            cause: BaseException = error
            while cause.__cause__ is not None and str(cause.__cause__).strip():
                cause = cause.__cause__
            raise UserError(str(cause).strip().partition("\n")[0]) from error
    assert program is not None
    exported = program.model_proto
    _name_outputs(exported.graph, output_names)
    _name_layers(exported.graph)
    simple = simplify(exported)
    _name_weights(simple.graph)
    return simple


def _check(graph: onnx.ModelProto, model: nn.Module, batches: Sequence[Tensor]) -> None:
    with error_context("the exported graph differs from the model"), torch.no_grad():
        runner = OnnxModule(graph.SerializeToString())
        for batch in batches:
            both = [[y] if isinstance(y, Tensor) else y for y in (runner(batch), model(batch))]
            for exported, reference in zip(*both, strict=True):
                limit = 1e-3 * (1 + float(reference.float().nan_to_num(0, 0, 0).abs().max()))
                torch.testing.assert_close(exported, reference, rtol=0, atol=limit)


def export_graph(
    model: nn.Module, images: Tensor, output_names: Sequence[str] = ("logits",)
) -> onnx.ModelProto:
    """The simplified graph of ``model``, checked against it on ``images``.

    It takes any batch size if the model allows that, and otherwise one image at a time.
    """
    model, images = portable(model), images.cpu().float()
    several = images if len(images) > 1 else torch.cat((images, images))
    try:
        graph = _export(model, several, output_names, is_dynamic=True)
        _check(graph, model, (several, images[:1]))
    except UserError:
        graph = _export(model, images[:1], output_names, is_dynamic=False)
        _check(graph, model, images[:2].split(1))
    return graph
