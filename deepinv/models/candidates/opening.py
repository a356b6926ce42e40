"""Open a candidate in the runtime that its form calls for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from torch import nn

from deepinv.errors import UserError
from deepinv.imports import resolve
from deepinv.models.candidates.in_python import Function, Module, Program
from deepinv.models.candidates.litert_file import LiteRtFile
from deepinv.models.candidates.onnx_file import OnnxFile
from deepinv.models.candidates.openvino_file import OpenVinoFile
from deepinv.models.candidates.runtime import Runtime
from deepinv.models.onnx.files import read_model
from deepinv.models.onnx.graphs import RuntimeModel, WholeFile
from deepinv.models.onnx.network import OnnxNetwork


def _of_callable(candidate: Any) -> Runtime:
    if isinstance(candidate, RuntimeModel | WholeFile):  # the result of a quantization
        return OnnxFile(onnx.load_from_string(candidate.file))
    if isinstance(candidate, nn.Module):
        return Module(candidate)
    if not callable(candidate):
        raise UserError(f"it is a {type(candidate).__name__}, which cannot be called")
    return Function(candidate)


def open_candidate(candidate: Path | Callable[..., Any], *, is_trusted: bool) -> Runtime:
    """A path may also name a function. Only a file that ``is_trusted`` may run code."""
    if not isinstance(candidate, Path):
        return _of_callable(candidate)
    if ":" in candidate.name and not candidate.exists():
        return _of_callable(resolve(str(candidate)))
    if not candidate.is_file():
        raise UserError("it is a folder, not a file" if candidate.is_dir() else "no such file")
    match candidate.suffix.lower():
        case ".onnx":
            return OnnxFile(read_model(candidate))
        case ".pt2":
            return Program(candidate.read_bytes(), is_trusted=is_trusted)
        case ".xml":
            return OpenVinoFile.read(candidate)
        case ".tflite":
            return LiteRtFile(candidate.read_bytes())
    raise UserError(
        "a candidate is an .onnx, .pt2 or .tflite file, OpenVINO's .xml file, or a function, "
        "written as file.py:function"
    )


def open_original(network: nn.Module) -> Runtime:
    """The original's ``network``, to set its size and its tensors beside a candidate's."""
    if isinstance(network, OnnxNetwork):
        return OnnxFile(onnx.load_from_string(network.file))
    return Module(network)
