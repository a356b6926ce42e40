"""Semantic segmenters, and models that give a mask."""

from typing import Any

from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.head import two_sided
from deepinv.models.outputs.structure import is_alone, main_tensor
from deepinv.modules.channels import upcast


def _centre(output: Tensor) -> Tensor:
    rows, columns = (slice(side // 3, side - side // 3) for side in output.shape[2:])
    return upcast(two_sided(output[:, :, rows, columns]))


class Segmentation(Classification):
    """Logits for each pixel, or one for a mask. Fidelity is the share of pixels that agree."""

    name, passing_fidelity, crops, precedence = "segmentation", 95.0, 128, 1
    is_classifier, is_spatial, tensor_names = False, True, ("logits", "out")

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """The maps of a detector's head are coarser than a quarter of the image."""
        is_named = isinstance(output, dict) and not output.keys().isdisjoint(cls.tensor_names)
        x = main_tensor(output, cls.tensor_names) if is_alone(output) or is_named else None
        if x is None or x.ndim != 4 or not x.is_floating_point():
            return False
        sides = zip(x.shape[2:], images.shape[2:], strict=True)
        return all(4 * side >= full >= side for side, full in sides)

    def shaped(self, output: Tensor) -> Tensor:
        output = output[:, None] if output.ndim == 3 else output
        if output.ndim != 4:
            raise UserError(
                f"its output has shape {tuple(output.shape)}, not (images, classes, height, width)"
            )
        return output

    def scores(self, output: Tensor) -> Tensor:
        return _centre(output).mean((2, 3))

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        """The class is asked of the middle third, and the rest is free."""
        pixels = _centre(output).flatten(2).mT
        each = labels.repeat_interleave(pixels.shape[1])
        return super().target_loss(pixels.flatten(0, 1), each, margin).view(len(labels), -1).mean(1)
