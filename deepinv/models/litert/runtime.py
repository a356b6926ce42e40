"""LiteRT as a PyTorch module, for any ``.tflite`` file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deepinv.errors import UserError, error_context
from deepinv.models.litert import package
from deepinv.models.onnx.runtime import BatchAxes, in_batches

# The name of the metadata entry that marks a file as deepinv's. It holds the file's ``Feeding``.
FEEDING_ENTRY = "deepinv_images"
# What the values of a file's NHWC images are: RGB in [0, 1], or those that its ONNX original takes.
Feeding = Literal["rgb_0_to_1", "as_original"]


class Port(NamedTuple):
    """An input or output. A ``scale`` of 0 means that its values are not quantized."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float
    zero_point: int
    tensor_index: int

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Real ``values`` as this input takes them."""
        if self.scale:
            values = np.rint(values / self.scale) + self.zero_point
        if self.dtype.kind in "iu" and values.dtype.kind == "f":
            limits = np.iinfo(self.dtype)
            values = np.rint(values).clip(limits.min, limits.max)
        return np.ascontiguousarray(values, self.dtype)

    def decoded(self, values: NDArray[Any]) -> NDArray[Any]:
        """The real numbers that this output's ``values`` stand for."""
        if not self.scale:
            return values
        return np.asarray((values.astype(np.float32) - self.zero_point) * np.float32(self.scale))


def _root(file: bytes) -> Any:
    model_type = package.schema().Model
    if not model_type.ModelBufferHasIdentifier(file, 0):
        raise UserError("it is not a .tflite file")
    return model_type.GetRootAs(file)


def feeding_of(file: bytes) -> Feeding | None:
    """How a file that deepinv wrote takes its images, or ``None`` for another tool's file."""
    model = _root(file)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == FEEDING_ENTRY.encode():
            return cast(Feeding, model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode())
    return None


def _port(details: Mapping[str, Any], name: str) -> Port:
    scale, zero_point = details["quantization"]
    shape = tuple(details["shape"].tolist())
    return Port(name, shape, np.dtype(details["dtype"]), scale, zero_point, details["index"])


def _ports(details: Sequence[Mapping[str, Any]], signature: Sequence[Any]) -> list[Port]:
    """With the names and order of a ``signature``'s entries, or of the graph if there are none."""
    if not signature:
        return [_port(tensor, tensor["name"]) for tensor in details]
    by_index = {tensor["index"]: tensor for tensor in details}
    return [_port(by_index[entry.tensorIndex], entry.name.decode()) for entry in signature]


def _signature(file: bytes) -> tuple[list[Any], list[Any]]:
    """The inputs and outputs of the main graph's signature. The interpreter would sort them."""
    model = _root(file)
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        if signature.SubgraphIndex() == 0:
            unpacked = package.schema().SignatureDefT.InitFromObj(signature)
            return unpacked.inputs, unpacked.outputs
    return [], []


class LiteRtModule(nn.Module):
    """A ``.tflite`` file, on the CPU, as a module that takes any number of images.

    The images go to its first input with 4 axes, in the layout that they have. Quantized inputs and
    outputs are taken and returned as real numbers. By default it has as many ``threads`` as
    PyTorch. With ``axes``, it returns that many outputs, each with its batch first.
    """

    def __init__(
        self, file: bytes | Path, *, threads: int | None = None, axes: BatchAxes | None = None
    ) -> None:
        super().__init__()
        self.file = file if isinstance(file, bytes) else file.read_bytes()
        self.axes = axes
        open_interpreter = package.interpreter().Interpreter
        with error_context("LiteRT cannot load the file"):
            input_entries, output_entries = _signature(self.file)
            self.interpreter = open_interpreter(
                model_content=self.file, num_threads=threads or torch.get_num_threads()
            )
            self.interpreter.allocate_tensors()
        self.inputs = _ports(self.interpreter.get_input_details(), input_entries)
        self.outputs = _ports(self.interpreter.get_output_details(), output_entries)

    def __deepcopy__(self, memo: Any) -> "LiteRtModule":
        return self  # an interpreter cannot be copied, and keeps nothing between runs

    @property
    def image_input(self) -> Port:
        for port in self.inputs:
            if len(port.shape) == 4:
                return port
        shapes = ", ".join(f"{port.name} of shape {port.shape}" for port in self.inputs)
        raise UserError(f"the file has no input for images, with 4 axes. It takes {shapes}")

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The outputs for all the file's ``inputs``, by name, in the shapes that it declares."""
        for port in self.inputs:
            if port.name not in inputs:
                raise UserError(f"beside the images, the file takes {port.name}")
            self.interpreter.set_tensor(port.tensor_index, port.encoded(inputs[port.name]))
        self.interpreter.invoke()
        values = [self.interpreter.get_tensor(port.tensor_index) for port in self.outputs]
        return [port.decoded(value) for port, value in zip(self.outputs, values, strict=True)]

    def run_once(self, batch: Tensor) -> list[Tensor]:
        """The outputs as the file gives them, for a batch of the size that it declares."""
        images = batch.detach().float().cpu().numpy()
        outputs = self.run({self.image_input.name: images})
        return [torch.from_numpy(y).to(batch.device) for y in outputs]

    def forward(self, images: Tensor) -> Any:
        return in_batches(self.run_once, images, self.image_input.shape[0], self.axes)
