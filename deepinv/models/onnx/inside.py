"""Look inside an ONNX file. ONNX Runtime runs its parts, so this needs no PyTorch twin."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from deepinv.models.input_range.inside import Stem, as_trial
from deepinv.models.onnx import tail
from deepinv.models.onnx.fused import unfused
from deepinv.models.onnx.runtime import Level, OnnxModule


def _constant(value: ir.Value | None) -> Tensor | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else torch.from_numpy(tensor.numpy().astype(np.float32))


class FileInside:
    """The file of ``runtime``. ``as_input`` gives NCHW images its layout."""

    @as_trial()
    def __init__(self, runtime: OnnxModule, as_input: Callable[[Tensor], Tensor]) -> None:
        self._feed, self._as_input = runtime.feed, as_input
        self._model = ir.from_proto(unfused(onnx.load_from_string(runtime.file)))
        passes.InlinePass()(self._model)
        self._model.graph.sort()

    def _up_to(self, values: Sequence[ir.Value]) -> OnnxModule:
        part = tail.part(self._model, list(self._model.graph.inputs), list(values))
        return OnnxModule(part.SerializeToString(), Level.ORT_DISABLE_ALL, self._feed)

    @as_trial()
    def stem(self, example: Tensor) -> Stem | None:
        norms = [node for node in self._model.graph if node.op_type == "BatchNormalization"]
        if not norms:
            return None
        x, _, _, mean_value, var_value = norms[0].inputs
        mean, var = _constant(mean_value), _constant(var_value)
        if x is None or mean is None or var is None:
            return None
        variances = [_constant(node.inputs[4]) for node in norms]
        smallest = min(float(values.min()) for values in variances if values is not None)
        runtime = self._up_to([x])

        @as_trial()
        def run(images: Tensor) -> Tensor:
            return runtime(self._as_input(images)).float()

        return Stem(run, mean, var, smallest)

    @cached_property
    def _layers(self) -> OnnxModule | None:
        outputs = [node.outputs[0] for node in tail.learned_layers(self._model.graph)]
        return self._up_to(outputs) if outputs else None

    @as_trial()
    def layer_outputs(self, image: Tensor) -> list[Tensor]:
        if self._layers is None:
            return []
        batch = image.expand(self._feed.batch or 1, -1, -1, -1)
        return [y.float() for y in self._layers.run_once(self._as_input(batch))]
