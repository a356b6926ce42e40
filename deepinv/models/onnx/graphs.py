"""The float ONNX graph of an ``ImageModel``, with how it is fed and read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import error_context
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.onnx import tail
from deepinv.models.onnx.export import check_graph, export_graph, simplify
from deepinv.models.onnx.fused import unfused
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.notes import copy_user_notes
from deepinv.models.onnx.opsets import OLDEST
from deepinv.models.onnx.runtime import BatchAxes, Feed, OnnxModule, batch_first, open_session
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.structure import with_tensors
from deepinv.models.program import quiet_exporter
from deepinv.models.sources.detector_heads import DETECTION_KEYS, DetectorHeads
from deepinv.modules.copies import portable
from deepinv.modules.outputs import tensors_of


def _output_names(outputs: Outputs) -> list[str]:
    bare = outputs.heads.get("")
    if bare is None:
        return [f"output_{k}" if k[0].isdigit() or k == "images" else k for k in outputs.heads]
    return ["probabilities" if bare.ends_in in ("softmax", "sigmoid") else outputs.kind.onnx_name]


def _detector_tail(detector: DetectorHeads, image: Tensor, names: list[str]) -> onnx.ModelProto:
    """The decoding and suppression for one ``image``, from the head's outputs of those ``names``.

    torchvision wrote them for the tracing exporter. ``torch.export`` cannot follow their branches.
    """
    decoder, head_outputs = portable(detector).decoder(image.cpu().float())
    file: Any = BytesIO()
    with quiet_exporter():
        torch.onnx.export(
            decoder,
            tuple(head_outputs),
            file,
            input_names=names,
            output_names=list(DETECTION_KEYS),
            dynamic_axes={key: {0: "detections"} for key in DETECTION_KEYS},
            opset_version=OLDEST,
            dynamo=False,
        )
    return simplify(onnx.load_from_string(file.getvalue()))


class ModelGraph:
    """A ``graph`` that returns what ``model`` does in a job, which is the output of its body.

    That of a PyTorch model takes RGB images in [0, 1], and the user's own file keeps its input.
    ``with_tail`` prepares what ``whole`` puts after the body.
    """

    def __init__(
        self,
        model: ImageModel,
        example: Tensor,
        opset: int | None = None,
        *,
        fixed_size: bool = False,
        with_tail: bool = False,
    ) -> None:
        self._model = model
        self.outputs = replace(model.outputs, sources=None)
        self.has_tail = with_tail and model.has_tail
        self.axes: BatchAxes | None = None
        self._tail: onnx.ModelProto | None = None
        network = model.network
        self.is_of_file = isinstance(network, OnnxNetwork)
        if isinstance(network, OnnxNetwork):
            self.inputs, self.axes = network.runtime.feed, network.runtime.axes
            self.graph = self._body_of_file(network, self.feed(example[:1]), opset)
        else:
            names = _output_names(self.outputs)
            with error_context("the model cannot be exported to ONNX"):
                flat = model.returning(Outputs.as_tuple)
                is_fixed = fixed_size or self.has_tail  # a detector's anchors are for one size
                self.graph = export_graph(flat, example, names, opset, fixed_size=is_fixed)
                if self.has_tail and isinstance(network, DetectorHeads):
                    self._tail = _detector_tail(network, example[:1], names)
            self.inputs = Feed.of(self.graph.graph)
        if self.has_tail:
            with error_context("the last nodes of the graph cannot be joined to the rest"):
                RuntimeModel(self.graph.SerializeToString(), self).for_user()(example)

    def _body_of_file(self, network: OnnxNetwork, x: Tensor, opset: int | None) -> onnx.ModelProto:
        model = unfused(onnx.load_from_string(network.file))
        parts = tail.cut(model)
        if parts is None:
            graph = simplify(model, opset)
            original = OnnxModule(network.file, feed=self.inputs)
            check_graph(graph, original, [x], self.inputs)
            return graph
        graph = simplify(parts.body, opset)
        original = OnnxModule(parts.body.SerializeToString(), feed=self.inputs)
        check_graph(graph, original, [x], self.inputs)
        parts = tail.without_constant_shapes(parts._replace(body=graph))
        self._tail = simplify(parts.tail, opset) if self.has_tail else None
        return parts.body

    def example_inputs(self, images: Tensor) -> dict[str, Any]:
        """The graph's inputs for the first of the ``images``, repeated if its batch is fixed."""
        return self.inputs(self.feed(images[[0] * (self.inputs.batch or 1)]))

    def feed(self, images: Tensor) -> Tensor:
        network = self._model.network
        if isinstance(network, OnnxNetwork):
            return network.as_input(self._model.normalise(images.to(self._model.mean)))
        return images

    def assemble(self, tensors: Sequence[Tensor]) -> Any:
        """The outputs of one run of ``graph``, in the original's tuple, dict or object."""
        return self.in_original_form(batch_first(tensors, self.axes))

    def in_original_form(self, tensors: Sequence[Tensor]) -> Any:
        return with_tensors(self.outputs.form, dict(zip(self.outputs.heads, tensors, strict=True)))

    def whole(self, body: bytes) -> bytes:
        """``body``, which is ``graph`` or was made from it, with the tail after it."""
        if self._tail is None:
            return body
        model = tail.join(onnx.load_from_string(body), self._tail)
        if isinstance(self._model.network, DetectorHeads):  # its tail is for one image
            model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        if isinstance(self._model.network, OnnxNetwork):  # joining has sorted its metadata
            copy_user_notes(source=onnx.load_from_string(self._model.network.file), target=model)
        return model.SerializeToString()

    def float_file(self) -> bytes:
        """The user's own file, or else the one that was exported."""
        network = self._model.network
        if isinstance(network, OnnxNetwork):
            return network.file
        return self.whole(self.graph.SerializeToString())

    def run_whole(self, runtime: OnnxModule, images: Tensor) -> Any:
        """What the user's model returns, from the ``runtime`` of a ``whole`` file."""
        network = self._model.network
        if isinstance(network, OnnxNetwork):
            return network.layout.run(runtime, self.feed(images))
        detections = (runtime.run_once(image) for image in images.split(1))
        return [dict(zip(DETECTION_KEYS, tensors, strict=True)) for tensors in detections]


class WholeFile(nn.Module):
    """An ONNX ``file`` with its tail, from RGB images in [0, 1] to the original's outputs."""

    def __init__(self, file: bytes, source: ModelGraph, *, exact: bool) -> None:
        super().__init__()
        self.file = file
        self.runtime = OnnxModule(file, feed=source.inputs, exact=exact)
        self._source = source

    def forward(self, images: Tensor) -> Any:
        return self._source.run_whole(self.runtime, images)


class RuntimeModel(ModelBase):
    """A ``body`` in ONNX Runtime, as a module from RGB images in [0, 1] to its outputs.

    ``file`` is the whole model, with any tail.
    """

    file_name = "model.onnx"

    def __init__(self, body: bytes, source: ModelGraph, *, exact: bool = False) -> None:
        super().__init__(source.outputs)
        self.file = source.whole(body)
        self.runtime = OnnxModule(body, feed=source.inputs, exact=exact, axes=source.axes)
        self._source = source
        self._exact = exact

    def run(self, images: Tensor) -> Any:
        return self._source.in_original_form(tensors_of(self.runtime(self._source.feed(images))))

    def for_user(self) -> nn.Module:
        if self._source.has_tail:
            return WholeFile(self.file, self._source, exact=self._exact)
        return super().for_user()


class OnnxFormat:
    """The ONNX files that are made from ``source``, in ONNX Runtime."""

    runtime_name = "ONNX Runtime"

    def __init__(self, source: ModelGraph, example: Tensor, *, exact: bool) -> None:
        self._source = source
        self._inputs = source.example_inputs(example)
        self._exact = exact

    def float_file(self) -> bytes:
        return self._source.float_file()

    def model(self, body: bytes) -> RuntimeModel:
        return RuntimeModel(body, self._source, exact=self._exact)

    def example_run(self, file: bytes, threads: int) -> Callable[[], Any]:
        """A function that runs a whole ``file`` on the example."""
        session = open_session(file, exact=self._exact, threads=threads)
        return lambda: session.run(None, self._inputs)
