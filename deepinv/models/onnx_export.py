"""The float ONNX graph of a model, with BatchNorm folded, and ONNX Runtime to run it."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from deepinv.core.modules import portable
from deepinv.errors import UserError

Level = onnxruntime.GraphOptimizationLevel


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantizer give advice that is meant for us, not for our users."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def feed(images: Tensor) -> dict[str, Any]:
    return {"images": images.float().cpu().contiguous().numpy()}


class OnnxModule(nn.Module):
    """An ONNX model on the CPU, as a module."""

    def __init__(
        self, model: bytes, level: Any = Level.ORT_ENABLE_ALL, save_as: Path | None = None
    ) -> None:
        super().__init__()
        self.file = model
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 3
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.optimized_model_filepath = str(save_as or "")
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def forward(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, feed(images))[0]).to(images.device)


def export_graph(model: nn.Module, images: Tensor) -> onnx.ModelProto:
    """``model`` for any batch size, checked against it on ``images``."""
    model, images = portable(model), images.cpu().float()
    with quiet(), tempfile.TemporaryDirectory() as folder:
        try:
            program = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=21,  # the first with 4-bit types
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # its own text is a page of advice
            raise UserError(str(error.__cause__ or error).strip().partition("\n")[0]) from error
        assert program is not None
        # The basic level folds BatchNorm and constants, and keeps to standard operators.
        path = Path(folder, "folded.onnx")
        OnnxModule(program.model_proto.SerializeToString(), Level.ORT_ENABLE_BASIC, path)
        folded = onnx.shape_inference.infer_shapes(onnx.load(path))
    for node in folded.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    runner = OnnxModule(folded.SerializeToString())
    for batch in (images, images[:1]):
        expected = model(batch)
        limit = 1e-3 * (1 + float(expected.abs().max()))
        torch.testing.assert_close(runner(batch), expected, rtol=0, atol=limit)
    return folded
