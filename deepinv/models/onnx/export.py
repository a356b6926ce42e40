"""Float ONNX graphs, exported from PyTorch or tidied from a file."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.errors import UserError, error_context
from deepinv.files import temporary_folder
from deepinv.models.onnx.opsets import OLDEST, all_graphs, oldest_opset, opset_of, with_opset
from deepinv.models.onnx.runtime import Feed, Level, OnnxModule, open_session, true_inputs
from deepinv.models.program import quiet_exporter
from deepinv.modules.copies import portable
from deepinv.modules.outputs import tensors_of

_EXPORTED_OPSET = 18  # the oldest that PyTorch's exporter writes
# The folders of an absolute path. Labels such as /m/01g317 are none.
_FOLDERS = re.compile(r"""(?<![\w:/.])(/[^\s/'"]{3,}|[A-Za-z]:|\\\\\w+)[/\\]([^\n/\\'",]*[/\\])*""")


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
    domains = {"", *(node.domain for graph in all_graphs(model.graph) for node in graph.node)}
    opsets = [one for one in model.opset_import if one.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    for part in (model.graph, *model.functions):
        _drop_notes(part)
    if model.doc_string:
        model.doc_string = _FOLDERS.sub("", model.doc_string)
    for entry in model.metadata_props:
        entry.value = _FOLDERS.sub("", entry.value)


def fold_constants(model: onnx.ModelProto, *, with_norms: bool = True) -> onnx.ModelProto:
    """``model`` with its constants computed, and BatchNorm merged into convolutions if asked."""
    model, inputs = copy.deepcopy(model), true_inputs(model.graph)
    graph = model.graph
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    # The first would wrap a transformer's linear layers in reshapes.
    without = [
        "MatMulAddFusion",
        *([] if with_norms else ["ConvBNFusion", "MatMul_BatchNormalization_Fusion"]),
    ]
    with temporary_folder() as folder:
        file, path = model.SerializeToString(), folder / "folded.onnx"
        # The basic level keeps to standard operators.
        open_session(file, Level.ORT_ENABLE_BASIC, save_as=path, without=without)
        folded = onnx.load(path)
    folded.ir_version = model.ir_version
    return folded


def simplify(graph: onnx.ModelProto, opset: int | None = None) -> onnx.ModelProto:
    """``graph`` with BatchNorm and constants folded, and with the same inputs and outputs.

    By default it keeps its opset, unless that is too old to be quantized.
    """
    with error_context("the ONNX graph cannot be loaded"):
        folded = fold_constants(with_opset(graph, opset or max(opset_of(graph), OLDEST)))
    declared = {one.name: one for one in (*graph.graph.input, *graph.graph.output)}
    for value in (*folded.graph.input, *folded.graph.output):
        value.CopyFrom(declared[value.name])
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
    uses = Counter(k for one in all_graphs(graph) for node in one.node for k in node.input)
    for node in graph.node:
        old, new = node.input[-1] if node.op_type == "MatMul" else "", f"{node.name}.weight"
        if old in constants and uses[old] == 1 and new not in uses:
            constants[old].name = node.input[-1] = new


def _name_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """The exporter would let a name such as ``mean`` clash with that of an inner tensor."""
    new = {name: f"{name}/inner" for name in names}
    new |= {one.name: name for one, name in zip(graph.output, names, strict=False)}
    for part in all_graphs(graph):
        for value in (*part.output, *part.value_info, *part.initializer):
            value.name = new.get(value.name, value.name)
        for tensors in (one for node in part.node for one in (node.input, node.output)):
            tensors[:] = [new.get(name, name) for name in tensors]


def _export(
    model: nn.Module, images: Tensor, output_names: Sequence[str], axes: dict[int, str]
) -> onnx.ModelProto:
    with quiet_exporter():
        try:
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=[f"{name}/output" for name in output_names],
                dynamic_shapes=(axes,) if axes else None,
                opset_version=_EXPORTED_OPSET,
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
    return exported


@torch.no_grad()
def check_graph(
    graph: onnx.ModelProto,
    original: Callable[[Tensor], Any],
    batches: Sequence[Tensor],
    feed: Feed | None = None,
) -> None:
    """Refuse a ``graph`` whose outputs are not the ``original``'s."""
    with error_context("the exported graph differs from the model"):
        runner = OnnxModule(graph.SerializeToString(), feed=feed)
        for batch in batches:
            pairs = zip(tensors_of(runner(batch)), tensors_of(original(batch)), strict=True)
            for own, true in pairs:
                limit = 1e-3 * (1 + float(true.float().nan_to_num(0, 0, 0).abs().max()))
                torch.testing.assert_close(own, true, rtol=0, atol=limit)


@torch.no_grad()
def _other_sizes(model: nn.Module, image: Tensor) -> list[Tensor]:
    """The image at those of a few other sizes that ``model`` takes, an odd one among them."""
    height, width = image.shape[2:]
    taken = []
    for size in (height + 32, width + 64), (height + 7, width + 3):
        with suppress(Exception):  # a model may raise anything at a size it was not built for
            model(resized := F.interpolate(image, size))
            taken.append(resized)
    return taken


def export_graph(
    model: nn.Module,
    images: Tensor,
    output_names: Sequence[str] = ("logits",),
    opset: int | None = None,
) -> onnx.ModelProto:
    """The simplified graph of ``model``, checked against it on ``images``.

    Its batch, height and width are free as far as the model and the exporter allow. By default it
    has the oldest opset that serves.
    """
    model, images = portable(model), images.cpu().float()
    several = images if len(images) > 1 else torch.cat((images, images))

    def attempt(axes: dict[int, str], *batches: Tensor) -> onnx.ModelProto:
        exported = _export(model, batches[0], output_names, axes)
        for version in [opset] if opset else sorted({oldest_opset(exported), _EXPORTED_OPSET}):
            try:
                check_graph(graph := simplify(exported, version), model, batches)
                break
            except UserError:
                if version in (opset, _EXPORTED_OPSET):
                    raise
        _name_weights(graph.graph)
        return graph

    if resized := _other_sizes(model, images[:1]):
        with suppress(UserError):
            return attempt({0: "batch", 2: "height", 3: "width"}, several, *resized)
    with suppress(UserError):
        return attempt({0: "batch"}, several, images[:1])
    return attempt({}, *images[:2].split(1))
