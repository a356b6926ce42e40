"""Where the error grows, along the tensors that two ONNX files share."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from deepinv.models.candidates.candidate import Candidate
from deepinv.models.candidates.inputs import Inputs
from deepinv.models.candidates.onnx_file import OnnxFile
from deepinv.models.candidates.onnx_tensors import FloatTensors
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.outputs.channels import LARGEST_ERROR

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CLIPS = ("Relu", "Clip")
_SHAPE_READERS = ("Shape", "Size")
_FAR_LESS = 1 / 3  # an error that falls to this share has gone, and was not merely damped


class LayerError(NamedTuple):
    """The relative error ``after`` a ``layer``, and the largest one ``before`` it.

    Some layers damp an error and the next bring it back, which is no growth.
    """

    layer: str
    before: float
    after: float

    @property
    def growth(self) -> float:
        """At an error of 1 nothing is left to lose."""
        return min(self.after, 1.0) - min(self.before, 1.0)


def _activations(model: OnnxFile) -> dict[str, onnx.NodeProto]:
    """The tensors that depend on the inputs' values, in order, each with the node that makes it."""
    reached, nodes = {port.name for port in model.inputs}, {}
    for node in model.model.graph.node:
        if node.op_type not in _SHAPE_READERS and not reached.isdisjoint(node.input):
            reached.update(node.output)
            nodes.update(dict.fromkeys(filter(None, node.output), node))
    return nodes


def _shared(nodes: Mapping[str, onnx.NodeProto], candidate: FloatTensors) -> dict[str, str]:
    """For each of the original's tensors that the ``candidate`` has too, its name there.

    A quantizer may let a tensor's range do the work of the ReLU after it, under either's name. So
    the values before a ReLU are not compared.
    """
    clipped = {node.input[0]: name for name, node in nodes.items() if node.op_type in _CLIPS}
    return {clipped.get(name, name): name for name in nodes if candidate.has(name)}


def _sums(x: Tensor, y: Tensor) -> Tensor:
    """For each channel, the products of 1, the candidate's ``x`` and the original's ``y``."""
    terms = torch.stack((torch.ones_like(y), x.to(y), y)).double()
    terms = terms.flatten(1)[None] if y.ndim < 2 else terms.movedim(2, 0).flatten(2)
    return terms @ terms.mT


def _errors(sums: Tensor) -> tuple[float, float]:
    """The relative error, and what is left of it if each channel may be scaled and shifted."""
    squares = sums[:, 1, 1] - 2 * sums[:, 1, 2] + sums[:, 2, 2]
    centred = sums - sums[:, :, :1] * sums[:, :1] / sums[:, :1, :1]
    unexplained = centred[:, 2, 2] - centred[:, 1, 2] ** 2 / centred[:, 1, 1].clamp(min=1e-30)
    size = sums[:, 2, 2].sum().clamp(min=1e-30)
    errors = (torch.stack((squares.sum(), unexplained.sum())).clamp(min=0) / size).sqrt()
    error, after_rescaling = errors.nan_to_num(LARGEST_ERROR).clamp(max=LARGEST_ERROR).tolist()
    return error, after_rescaling


def _measured(
    pairs_of_runs: Iterable[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]],
) -> dict[str, Tensor]:
    """The ``_sums`` over all runs, for the float tensors that have one shape in both files."""
    sums: dict[str, Tensor] = {}
    for found, expected in pairs_of_runs:
        for x, (name, y) in zip(found.values(), expected.items(), strict=True):
            is_float = all(isinstance(z, Tensor) and z.is_floating_point() for z in (x, y))
            if is_float and x.shape == y.shape and y.numel():
                sums[name] = sums.get(name, 0) + _sums(x, y)
    return sums


def _nearest(nodes: Mapping[str, onnx.NodeProto], among: Collection[str]) -> dict[str, set[str]]:
    """For each tensor, the nearest ones ``among`` those from which it is computed."""
    nearest: dict[str, set[str]] = {}
    for name, node in nodes.items():
        nearest[name] = set()
        for source in node.input:
            nearest[name] |= {source} if source in among else nearest.get(source, set())
    return nearest


def _true_errors(
    nodes: Mapping[str, onnx.NodeProto], sums: Mapping[str, Tensor]
) -> dict[str, float]:
    """The errors by tensor, in order, without those that are only a change of scale.

    Equalisation scales a tensor's channels, and a later layer undoes that.
    """
    sources = _nearest(nodes, sums)
    errors: dict[str, float] = {}
    next_errors: dict[str, float] = {}  # the largest true error that follows each tensor
    for name in reversed([name for name in nodes if name in sums]):
        error, after_rescaling = _errors(sums[name])
        later = next_errors.get(name, error)
        if max(after_rescaling, later) >= _FAR_LESS * error:
            errors[name] = later = error
        for source in sources[name]:
            next_errors[source] = max(next_errors.get(source, 0.0), later)
    return dict(reversed(errors.items()))


def _layer_of(name: str, nodes: Mapping[str, onnx.NodeProto], errors: Collection[str]) -> str:
    """The layer with weights that has run since the last tensor with an error, or else the node."""
    node = nodes[name]
    while node.op_type not in _WITH_WEIGHTS:
        if node.input[0] in errors or node.input[0] not in nodes:
            return nodes[name].name or name
        node = nodes[node.input[0]]
    return node.name or node.output[0]


@torch.no_grad()
def layer_errors(candidate: Candidate, original: ImageModel, images: Tensor) -> list[LayerError]:
    """One for each shared tensor, in order. There are none unless both are ONNX files."""
    runtime, network = candidate.runtime, original.network
    if not (isinstance(runtime, OnnxFile) and isinstance(network, OnnxNetwork)):
        return []
    body = OnnxFile(onnx.load_from_string(network.runtime.file))
    nodes = _activations(body)
    shared = _shared(nodes, FloatTensors(runtime.model))
    if len(shared) <= len(body.output_names):
        return []
    found, expected = runtime.reading(list(shared.values())), body.reading(list(shared))
    assert found is not None and expected is not None
    original_inputs = Inputs(body, original, "as_original")
    sums = _measured(
        (found.run(candidate.inputs.of_one(image)), expected.run(original_inputs.of_one(image)))
        for image in images
    )
    errors = _true_errors(nodes, sums)
    sources = _nearest(nodes, errors)
    by_tensor: dict[str, LayerError] = {}
    for name, error in errors.items():
        earlier = [by_tensor[source] for source in sources[name]]
        before = max((max(layer.before, layer.after) for layer in earlier), default=0.0)
        by_tensor[name] = LayerError(_layer_of(name, nodes, errors), before, error)
    return list(by_tensor.values())
