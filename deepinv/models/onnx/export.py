"""Float ONNX graphs, exported from PyTorch or tidied from a file."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.errors import UserError, error_context, first_line, is_out_of_memory
from deepinv.files import temporary_folder
from deepinv.models.onnx.notes import copy_user_notes
from deepinv.models.onnx.opsets import OLDEST, all_graphs, oldest_opset, opset_of, with_opset
from deepinv.models.onnx.runtime import Feed, Level, OnnxModule, open_session, true_inputs
from deepinv.models.program import quiet_exporter
from deepinv.modules.copies import portable
from deepinv.modules.outputs import tensors_of

_EXPORTED_OPSET = 18  # the oldest that PyTorch's exporter writes
_OPSET_WITH_GELU = 20  # where it is asked for, the exporter does not spell that operator out
_TOLERANCE = 1e-3  # as a share of the largest output. Float32's rounding stays well below it


def fold_constants(model: onnx.ModelProto, *, with_norms: bool = True) -> onnx.ModelProto:
    """``model`` with its constants computed, and BatchNorm merged into convolutions if asked."""
    inputs = true_inputs(model.graph)
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    disabled = ["MatMulAddFusion"]  # which would wrap a transformer's linear layers in reshapes
    if not with_norms:
        disabled += ["ConvBNFusion", "MatMul_BatchNormalization_Fusion"]
    with temporary_folder() as folder:
        path = folder / "folded.onnx"
        level = Level.ORT_ENABLE_BASIC  # which keeps to standard operators
        open_session(model.SerializeToString(), level, save_as=path, without=disabled)
        folded = onnx.load(path)
    folded.ir_version = model.ir_version
    return folded


def _drop_unused_domains(model: onnx.ModelProto) -> None:
    """ONNX Runtime imports every operator domain that it knows."""
    used = {node.domain for graph in all_graphs(model.graph) for node in graph.node}
    opsets = [opset for opset in model.opset_import if opset.domain in ("", *used)]
    del model.opset_import[:]
    model.opset_import.extend(opsets)


def simplify(graph: onnx.ModelProto, opset: int | None = None) -> onnx.ModelProto:
    """``graph`` with BatchNorm and constants folded, and with the same inputs and outputs.

    By default it keeps its opset, unless that is too old to be quantized.
    """
    with error_context("the ONNX graph cannot be loaded"):
        opset = opset or max(opset_of(graph), OLDEST)
        folded = fold_constants(with_opset(graph, opset))
    declared = {value.name: value for value in (*graph.graph.input, *graph.graph.output)}
    for value in (*folded.graph.input, *folded.graph.output):
        value.CopyFrom(declared[value.name])
    _drop_unused_domains(folded)
    copy_user_notes(source=graph, target=folded)
    return folded


def _name_layers(graph: ir.Graph) -> None:
    """Call each convolution and matrix product by the path of the module that ran it."""
    calls: Counter[str] = Counter()
    for node in graph:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            continue
        # The exporter lists the root module, the paths of the modules inside it, and the operator.
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        modules = re.findall(r"'([^']*)'", scopes)[1:-1]
        if not modules:
            continue
        path = modules[-1]
        weight = node.inputs[1].name
        if weight.endswith(".weight"):  # a folded convolution has the scope of its BatchNorm
            path = weight.removesuffix(".weight")
        calls[path] += 1
        node.name = path if calls[path] == 1 else f"{path}#{calls[path]}"


def _name_weights(graph: onnx.GraphProto) -> None:
    """Call the transposed weights of linear layers, which the exporter numbers, by their layer."""
    tensors = ir.convenience.create_value_mapping(ir.from_proto(graph))
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    for node in graph.node:
        if node.op_type != "MatMul":
            continue
        weight = tensors[node.input[1]]
        name = f"{node.name}.weight"
        if weight.is_initializer() and len(weight.uses()) == 1 and name not in tensors:
            initializers[weight.name].name = name
            node.input[1] = name


def _name_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """The exporter would let a name such as ``mean`` clash with that of an inner tensor."""
    tensors = ir.convenience.create_value_mapping(graph)
    for name in names:
        if name in tensors:
            tensors[name].name = f"{name}/inner"
    for output, name in zip(graph.outputs, names, strict=False):
        output.name = name


def _first_cause(error: BaseException) -> BaseException:
    """The earliest error with a message in the chain that led to ``error``."""
    while error.__cause__ is not None and str(error.__cause__).strip():
        error = error.__cause__
    return error


def _export(
    model: nn.Module,
    images: Tensor,
    output_names: Sequence[str],
    free_axes: Mapping[int, str],
    opset: int,
) -> onnx.ModelProto:
    with quiet_exporter():
        try:
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=[f"{name}/output" for name in output_names],
                dynamic_shapes=(dict(free_axes),) if free_axes else None,
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # its own text is a page of advice
            cause = _first_cause(error)
            if is_out_of_memory(cause):  # which says nothing on whether the axes can be free
                raise cause from None
            raise UserError(first_line(cause)) from error
    assert program is not None
    _name_outputs(program.model.graph, output_names)
    _name_layers(program.model.graph)
    return program.model_proto


@torch.no_grad()
def check_graph(
    graph: onnx.ModelProto,
    original: Callable[[Tensor], Any],
    batches: Sequence[Tensor],
    feed: Feed | None = None,
) -> None:
    """Refuse a ``graph`` whose outputs are not the ``original``'s."""
    with error_context("the exported graph differs from the model"):
        runtime = OnnxModule(graph.SerializeToString(), feed=feed)
        for batch in batches:
            pairs = zip(tensors_of(runtime(batch)), tensors_of(original(batch)), strict=True)
            for output, expected in pairs:
                finite = expected.float().nan_to_num(nan=0, posinf=0, neginf=0)
                tolerance = _TOLERANCE * (1 + float(finite.abs().max()))
                torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)


@torch.no_grad()
def _other_sizes(model: nn.Module, image: Tensor) -> list[Tensor]:
    """The image at those of two other sizes, one of them odd, that ``model`` takes."""
    height, width = image.shape[2:]
    accepted = []
    for size in (height + 32, width + 64), (height + 7, width + 3):
        resized = F.interpolate(image, size)
        # A model may raise anything at a size it was not built for. A lack of memory is passed on.
        with suppress(UserError), error_context("the model refuses this size"):
            model(resized)
            accepted.append(resized)
        if not accepted:  # a size that is nearly its own may flatten to as many values by chance
            break
    return accepted


def _checked_export(
    model: nn.Module,
    output_names: Sequence[str],
    opset: int | None,
    free_axes: Mapping[int, str],
    batches: Sequence[Tensor],
) -> onnx.ModelProto:
    """The graph that ``model`` gives for the first of the ``batches``, checked on all of them."""
    has_gelu = opset is not None and opset >= _OPSET_WITH_GELU
    exported_opset = _OPSET_WITH_GELU if has_gelu else _EXPORTED_OPSET
    exported = _export(model, batches[0], output_names, free_axes, exported_opset)

    def at_opset(version: int) -> onnx.ModelProto:
        graph = simplify(exported, version)
        check_graph(graph, model, batches)
        _name_weights(graph.graph)
        return graph

    if opset:
        return at_opset(opset)
    oldest = oldest_opset(exported)
    if oldest < _EXPORTED_OPSET:
        with suppress(UserError):  # an operator may mean something else there
            return at_opset(oldest)
    return at_opset(_EXPORTED_OPSET)


def export_graph(
    model: nn.Module,
    images: Tensor,
    output_names: Sequence[str] = ("logits",),
    opset: int | None = None,
    *,
    fixed_size: bool = False,
) -> onnx.ModelProto:
    """The simplified graph of ``model``, checked against it on ``images``.

    Its batch, height and width are free as far as the model and the exporter allow. With
    ``fixed_size`` it takes only the height and width of ``images``. By default it has the oldest
    opset that serves.
    """
    model = portable(model)
    images = images.cpu().float()
    single = images[:1]
    # The exporter takes an axis of size 1 as fixed.
    several = images if len(images) > 1 else torch.cat((images, images))
    export = partial(_checked_export, model, output_names, opset)

    # Each attempt frees fewer axes. A fault that has another cause is raised again by the last.
    resized = [] if fixed_size else _other_sizes(model, single)
    if resized:
        with suppress(UserError):
            return export({0: "batch", 2: "height", 3: "width"}, [several, *resized])
    with suppress(UserError):
        return export({0: "batch"}, [several, single])
    return export({}, images[:2].split(1))
