"""A candidate in OpenVINO's ``.xml`` and ``.bin`` files, which OpenVINO runs."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.errors import UserError
from deepinv.imports import import_optional
from deepinv.models.candidates.runtime import Input, Runtime, count_weights
from deepinv.models.onnx.network import OnnxNetwork

_TELEMETRY = "openvino_telemetry"


def import_openvino() -> Any:
    """OpenVINO reports its own import, unless it finds no package for telemetry. So hide that."""
    if _TELEMETRY in sys.modules:  # the caller's program has loaded it
        return import_optional("openvino", extra="openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_optional("openvino", extra="openvino")
    finally:
        del sys.modules[_TELEMETRY]


def _name(port: Any) -> str:
    """A tensor may have several names, or none."""
    return port.any_name if port.names else port.get_node().friendly_name


def _input(port: Any) -> Input:
    shape = tuple(size.get_length() if size.is_static else 0 for size in port.partial_shape)
    return Input(_name(port), shape, port.element_type.to_dtype())


class OpenVinoFile(Runtime):
    """OpenVINO's ``model`` on the CPU. ``output_names`` replace those of its outputs."""

    name = "OpenVINO"

    def __init__(
        self,
        model: Any,
        files: Sequence[bytes],
        output_names: Sequence[str] | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        self._model = model
        self._output_names = output_names or [_name(port) for port in model.outputs]
        self._threads = threads or torch.get_num_threads()
        self.inputs = [_input(port) for port in model.inputs]
        self.files = files
        constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
        self.weights = count_weights(list(node.get_output_shape(0)) for node in constants)

    @classmethod
    def read(cls, path: Path) -> "OpenVinoFile":
        """From the ``.xml`` file at ``path``, and the ``.bin`` file beside it."""
        core = import_openvino().Core()
        beside = [path.with_suffix(suffix) for suffix in (".bin", ".BIN", ".Bin")]
        weights = next(filter(Path.is_file, beside), None)
        if weights is None:
            raise UserError(f"its weights belong in {beside[0].name} beside it, which is missing")
        files = [path.read_bytes(), weights.read_bytes()]
        return cls(core.read_model(*files), files)

    @cached_property
    def _compiled(self) -> Any:
        # By default OpenVINO computes in 16 bits on some processors, which is no fault of the file.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": self._threads}
        return import_openvino().Core().compile_model(self._model, "CPU", settings)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        arrays = self._compiled([inputs[port.name].cpu().numpy() for port in self.inputs])
        outputs = map(torch.from_numpy, arrays.to_tuple())
        return dict(zip(self._output_names, outputs, strict=True))

    def reading(self, names: Sequence[str]) -> "OpenVinoFile | None":
        model = self._model.clone()
        ports = [port for node in model.get_ops() for port in node.outputs()]
        by_name = {name: port for port in ports for name in port.names}
        if not by_name.keys() >= set(names):
            return None
        part = import_openvino().Model([by_name[name] for name in names], model.get_parameters())
        return OpenVinoFile(part, self.files, names)

    def for_timing(self) -> "OpenVinoFile":
        return OpenVinoFile(self._model, self.files, threads=1)

    def original_for_timing(self, network: nn.Module) -> "OpenVinoFile | None":
        if not isinstance(network, OnnxNetwork):
            return None
        model = import_openvino().Core().read_model(network.file)
        return OpenVinoFile(model, [network.file], threads=1)
