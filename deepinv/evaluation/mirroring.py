"""Whether a model tells left from right, as one of digits or of text does."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import Precision
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.sequence import Text

_CHARACTERS = "2345679aefghkrszBCDEFGJKLNPRSZ"  # none of which is its own mirror image
# How many of them are tried: as many as have so many pixels, and no fewer than this.
_PIXELS = 2**16
_FEWEST = 4
# Classifiers of digits and letters reached 0.4 to 0.5, and those that were trained with mirrored
# images 0.75 to 0.98. Not to mirror is the smaller loss.
_LEAST_AGREEMENT = 0.7


def _characters(size: tuple[int, int, int]) -> Tensor:
    """Images of one large character each, light on dark."""
    channels, height, width = size
    font = ImageFont.load_default(max(1.0, 0.9 * min(height, width)))
    images = []
    for character in _CHARACTERS[: max(_FEWEST, _PIXELS // (height * width))]:
        canvas = Image.new("L", (width, height))
        centre, boldness = (width / 2, height / 2), min(height, width) // 28
        ImageDraw.Draw(canvas).text(centre, character, 255, font, "mm", stroke_width=boldness)
        images.append(torch.from_numpy(np.array(canvas)) / 255)
    return torch.stack(images)[:, None].repeat(1, channels, 1, 1)


@torch.no_grad()
def mirror_agreement(model: ImageModel, precision: Precision) -> float:
    """The cosine between a classifier's probabilities for characters and for their mirror images.

    It is the lower of those for light and for dark characters, since a reader knows only one kind.
    """
    light = precision.place(_characters(model.input_size))
    cosines = []
    for images in (light, 1 - light):
        plain, mirrored = (model(x).softmax(1).flatten() for x in (images, images.flip(3)))
        cosines.append(float(F.cosine_similarity(plain, mirrored, dim=0)))
    return min(cosines)


def allows_mirroring(model: ImageModel, precision: Precision) -> bool:
    """Whether a mirrored image can stand in for the image itself.

    A map, a box or a point moves with the image, and stays as true. A class may not.
    """
    if isinstance(model.kind, Text):
        return False
    return not model.kind.is_classifier or mirror_agreement(model, precision) >= _LEAST_AGREEMENT
