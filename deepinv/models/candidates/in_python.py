"""Candidates that Python runs: any function, a PyTorch module, and a ``torch.export`` program."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.models.candidates.runtime import Input, Runtime, count_weights
from deepinv.models.image_model import ModelBase
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.outputs.structure import named_tensors
from deepinv.models.program import load_program

_FLOAT = np.dtype("float32")


def _copied_as_tensors(output: Any) -> Any:
    """A device may write its next answer into the same memory."""
    if isinstance(output, np.ndarray):
        return torch.from_numpy(output.copy())
    if isinstance(output, Tensor):
        return output.detach().clone()
    if isinstance(output, Mapping):
        return {key: _copied_as_tensors(part) for key, part in output.items()}
    if isinstance(output, tuple | list):
        return [_copied_as_tensors(part) for part in output]
    return output


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a block, also for an exported program, which refuses ``eval()``."""
    in_training = [layer for layer in module.modules() if layer.training]
    for layer in in_training:
        layer.training = False
    try:
        yield
    finally:
        for layer in in_training:
            layer.training = True


def _first_weight(module: nn.Module) -> Tensor:
    """A tensor with the device and float type of ``module``."""
    floats = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
    return next(floats, torch.empty(0))


class Function(Runtime):
    """It gets a float32 tensor on the CPU, and may return tensors or NumPy arrays."""

    name = "Python"
    takes_other_inputs = False

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self._function = function
        self.inputs = [Input("input", (0, 0, 0, 0), _FLOAT)]

    def _call(self, images: Tensor) -> Any:
        return self._function(images.cpu())

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        (images,) = inputs.values()
        return named_tensors(_copied_as_tensors(self._call(images.clone())))

    def size(self) -> int | None:
        return None


class Module(Function):
    """It runs in evaluation mode, on its own device and in its own precision."""

    name = "PyTorch"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._module = module
        self._like = _first_weight(module)
        self._tensors = named_tensors(module.state_dict()).values()
        self.weights = count_weights(x.shape for x in self._tensors)
        if isinstance(module, ModelBase):  # the result of a job
            self.feeding = "rgb_0_to_1"

    def _call(self, images: Tensor) -> Any:
        with _evaluating(self._module):
            return self._module(images.to(self._like))

    def size(self) -> int | None:
        return sum(x.numel() * x.element_size() for x in self._tensors) or None

    def for_timing(self) -> Runtime | None:
        return self if self.weights else None  # or it only wraps something else

    def original_for_timing(self, network: nn.Module) -> Runtime | None:
        is_file = isinstance(network, OnnxNetwork)
        is_on_same_device = _first_weight(network).device == self._like.device
        return Module(network) if is_on_same_device and not is_file else None


class Program(Module):
    """A ``.pt2`` file. Unless it ``is_trusted``, one that could run code is refused."""

    def __init__(self, file: bytes, *, is_trusted: bool) -> None:
        program = load_program(file, is_trusted=is_trusted)
        super().__init__(program.module(check_guards=False))  # guards are code from the file
        self.files = [file]
        self.weights += count_weights(x.shape for x in named_tensors(program.constants).values())
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self.inputs = []
        for name in program.graph_signature.user_inputs:
            example = examples[name]
            shape = tuple(size if isinstance(size, int) else 0 for size in example.shape)
            dtype = np.dtype("uint8") if example.dtype == torch.uint8 else _FLOAT
            self.inputs.append(Input(name, shape, dtype))
            self._like = torch.empty(0, dtype=example.dtype, device=example.device)

    def size(self) -> int:
        return len(self.files[0])
