"""The tail of a candidate: its last steps, which select, sort or round, as the original's do."""

from collections.abc import Collection
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn

from deepinv.errors import UserError
from deepinv.models.candidates.inputs import Inputs
from deepinv.models.candidates.onnx_file import OnnxFile
from deepinv.models.candidates.outputs import names_in_files
from deepinv.models.candidates.runtime import Runtime
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.onnx import tail
from deepinv.models.onnx.fused import unfused
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.sources.detector_heads import DETECTION_KEYS
from deepinv.modules.outputs import tensors_of

_CLOSE = 0.02  # of the largest value: a few steps of 8 bits
_LEAST_AGREEMENT = 0.9  # of a tail's values. Rounding may swap a few close calls


def has_tail(original: ImageModel, *, whole: Collection[str], body: Collection[str]) -> bool:
    """Whether a candidate has a tail, by the names of the outputs of its ``whole`` and ``body``.

    A tail that only moves the batch to another axis is not cut off, and leaves the names alone.
    """
    network = original.network
    if isinstance(network, OnnxNetwork) and network.runtime is network.whole_runtime:
        return set(whole) == set(names_in_files(original).values())
    return set(whole) != set(body)


class WithTail(nn.Module):
    """A candidate with its tail, from RGB images in [0, 1] to what the user's model returns."""

    def __init__(self, runtime: Runtime, inputs: Inputs, original: ImageModel) -> None:
        super().__init__()
        self._runtime = runtime
        self._inputs = inputs
        network = original.network
        self._layout = None
        self.names = list(DETECTION_KEYS)
        if isinstance(network, OnnxNetwork):
            self._layout = network.layout._replace(
                batch=inputs.images.shape[0] or network.layout.batch
            )
            self.names = [value.name for value in network.whole_runtime.session.get_outputs()]

    def run_once(self, images: Tensor) -> list[Any]:
        """The outputs for one batch, in the original's order."""
        outputs = self._runtime.run(self._inputs(images))
        if len(outputs) != len(self.names):
            raise UserError(
                f"its outputs are not the original's. It returns {', '.join(outputs)}, and the "
                f"original {', '.join(self.names)}"
            )
        order = self.names if outputs.keys() == set(self.names) else outputs
        values = [outputs[name] for name in order]
        return [y.to(images.device) if isinstance(y, Tensor) else y for y in values]

    def forward(self, images: Tensor) -> Any:
        if self._layout is not None:
            return self._layout.run(cast(OnnxModule, self), images)
        detections = map(self.run_once, images.split(1))
        return [dict(zip(self.names, tensors, strict=True)) for tensors in detections]


def _agreement(found: Any, expected: Tensor) -> float:
    """The share of an output's values that are as ``expected``."""
    if not isinstance(found, Tensor) or found.numel() != expected.numel():
        return 0.0
    if not expected.numel():
        return 1.0
    tolerance = _CLOSE * float(expected.abs().max()) if expected.is_floating_point() else 0.0
    differences = found.cpu().flatten().double() - expected.flatten().double()
    return float((differences.abs() <= tolerance).double().mean())


@torch.no_grad()
def check_tail(whole: WithTail, body: ModelBase, original: ImageModel, images: Tensor) -> None:
    """Refuse a tail that does not do what the original's does, since no verdict would see that.

    Both tails get what the candidate's ``body`` makes of the ``images``.
    """
    whole(images[:1])  # which checks the number of its outputs
    network = original.network
    if not isinstance(network, OnnxNetwork):
        return
    parts = tail.cut(unfused(onnx.load_from_string(network.file)))
    if parts is None:
        return
    assert network.runtime.axes is not None
    original_body, original_tail = OnnxFile(parts.body), OnnxFile(parts.tail)
    original_inputs = Inputs(original_body, original, "as_original")
    shares: dict[str, list[float]] = {}
    for image in images:
        batch = image.expand(original_inputs.batch, *image.shape)
        values = original_inputs(batch)
        values |= original_body.run(values)  # the tail may need shapes from it too
        measured = zip(
            parts.measured, tensors_of(body.run(batch)), network.runtime.axes, strict=True
        )
        for name, y, axis in measured:
            values[name] = y.movedim(0, axis or 0).reshape(values[name].shape).to(values[name])
        expected = original_tail.run(
            {port.name: values[port.name] for port in original_tail.inputs}
        )
        for name, found in zip(expected, whole.run_once(batch), strict=True):
            if isinstance(expected[name], Tensor):
                shares.setdefault(name, []).append(_agreement(found, expected[name]))
    for name, by_image in shares.items():
        share = sum(by_image) / len(by_image)
        if share < _LEAST_AGREEMENT:
            raise UserError(
                f"its last steps, after {' and '.join(parts.measured)}, are not the original's: "
                f"from the same values, {1 - share:.0%} of {name} comes out differently. They "
                "select, sort or round, so no error can be measured on them. Leave them in float, "
                "and as they are"
            )
