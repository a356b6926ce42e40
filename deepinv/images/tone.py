"""How dark and how flat a model's own images are, so that drawn ones can be made alike."""

from typing import NamedTuple

from torch import Tensor

from deepinv.execution.precision import to_device
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.conventions import Convention, TrainingImages
from deepinv.models.input_range.memory import Memory

_DRAWING_SPREAD = 0.28  # the standard deviation of the values in drawn images
_PHOTOGRAPH_SPREAD = 0.19  # from which on drawings stand in for a model's images as they are


class Tone(NamedTuple):
    """Scales images by ``contrast``, and raises each channel by its ``black``."""

    contrast: float
    black: Tensor

    @classmethod
    def of(cls, model: ImageModel, memory: Memory) -> "Tone | None":
        """By the first BatchNorm, or else by ``mean`` and ``std``. Photographs need none.

        A quantizer that has seen flat images clips everything in drawings of full contrast.
        """
        mean, spread = model.mean.flatten(), float(model.spread.mean())
        if memory.inputs is not None:
            images = TrainingImages(memory.inputs, Convention.of(model))
            mean, spread = images.mean.flip(0) if model.is_bgr else images.mean, images.spread
        if spread >= _PHOTOGRAPH_SPREAD:
            return None
        contrast = spread / _DRAWING_SPREAD
        black = (mean.cpu().float() - contrast / 2).clamp(0, 1 - contrast)
        return cls(contrast, black.view(-1, 1, 1))

    def __call__(self, images: Tensor) -> Tensor:
        return self.contrast * images + to_device(self.black, images.device, images.dtype)
