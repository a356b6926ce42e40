"""Whether a model tells left from right, as one of digits or of text does."""

import math

import torch
from torch import Tensor

from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.models.image_model import ImageModel

# How many images are tried: as many as have so many pixels, within these limits.
_PIXELS = 2**17
_FEWEST = 6
_MOST = 64
_LARGEST_CHANGE = 0.5


def _answers(model: ImageModel, images: Tensor) -> Tensor:
    """A row for each image. Logits are centred, since their offset changes no answer."""
    scores = model.kind.scores(model(images)).double()
    return scores - scores.mean(1, keepdim=True) if model.kind.is_classifier else scores


@torch.no_grad()
def mirror_change(model: ImageModel, precision: Precision) -> float:
    """How much a mirror changes the answer to a drawn image. Another image changes it by 1."""
    count = min(_MOST, max(_FEWEST, _PIXELS // math.prod(model.input_size[1:])))
    images = precision.place(drawn_images(model.input_size, RngKey(0), slice(0, count)))
    answers, mirrored = _answers(model, images), _answers(model, images.flip(3))
    by_mirror = (answers - mirrored).square().mean()
    by_other_image = answers.var(0).mean() + mirrored.var(0).mean()
    return float((by_mirror / by_other_image).nan_to_num(0))


def allows_mirroring(model: ImageModel, precision: Precision) -> bool:
    """Whether a mirrored image can stand in for the image itself."""
    if model.kind.name == "sequence":
        return False
    if model.kind.is_spatial:  # a map or a box moves with the image, and stays as true
        return True
    return mirror_change(model, precision) <= _LARGEST_CHANGE
