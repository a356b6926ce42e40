"""A bounded selection of labelled images, and its grid."""

import math
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from deepinv.execution.precision import Precision
from deepinv.execution.state import State
from deepinv.images.datasets import Images
from deepinv.images.folders import to_picture
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen

# The grid's measures, in pixels.
_CAPTION = 18
_GAP = 2
_MIN_SIDE = 96
_MAX_SIDE = 256
_WIDTH = 1800
# The most that a gallery holds.
_IMAGES = 100
_CLASSES = 32
_PER_CLASS = 6


class Gallery:
    """The first images of the first classes to arrive. ``caption`` precedes a class's name.

    Unless it ``is_synthetic``, the images count as the user's own, which are not passed on.
    """

    def __init__(
        self, classes: Sequence[str], caption: str = "", *, is_synthetic: bool = False
    ) -> None:
        self._classes, self._caption, self.is_synthetic = classes, caption, is_synthetic
        self._kept: dict[int, list[Image.Image]] = {}

    def room_for(self, labels: Tensor) -> list[int]:
        """The positions of those images with ``labels`` that ``add`` would keep."""
        counts = Counter({label: len(pictures) for label, pictures in self._kept.items()})
        per_class = _PER_CLASS if any(self._classes) else _CLASSES
        positions = []
        for position, label in enumerate(labels.tolist()):
            has_column = label in counts or len(counts) < _CLASSES
            if has_column and counts[label] < per_class and counts.total() < _IMAGES:
                counts[label] += 1
                positions.append(position)
        return positions

    def add(self, pixels: Tensor, labels: Tensor) -> None:
        """Keep what there is room for, of bytes shaped (N, C, H, W)."""
        for position in self.room_for(labels):
            self._kept.setdefault(int(labels[position]), []).append(_shown(pixels[position]))

    def state_dict(self) -> State:
        kept = [[k, [torch.tensor(np.array(one)) for one in v]] for k, v in self._kept.items()]
        state = {"classes": list(self._classes), "caption": self._caption, "kept": kept}
        return state | {"is_synthetic": self.is_synthetic}

    @classmethod
    def from_state(cls, state: State) -> "Gallery":
        gallery = cls(state["classes"], state["caption"], is_synthetic=state["is_synthetic"])
        for label, kept in state["kept"]:
            gallery._kept[label] = [Image.fromarray(pixels.numpy()) for pixels in kept]
        return gallery

    def __len__(self) -> int:
        return sum(map(len, self._kept.values()))

    def columns(self) -> list[tuple[str, list[Image.Image]]]:
        """Each class's caption and pictures, in the order of the classes."""
        ordered = sorted(self._kept.items())
        if not any(self._classes):
            return [("", [picture]) for _, kept in ordered for picture in kept]
        return [(self._caption + self._classes[label], kept) for label, kept in ordered]

    def grid(self) -> Image.Image:
        """A column for each class, in as many bands as it takes."""
        columns = self.columns()
        width, height = (side + _GAP for side in columns[0][1][0].size)
        width = max(width, _MIN_SIDE)
        across = min(len(columns), 10, max(1, _WIDTH // (width - _GAP)))
        band = _CAPTION + height * max(len(kept) for _, kept in columns)
        grid = Image.new("RGB", (across * width, -(-len(columns) // across) * band), "white")
        # Pillow's own font has no accented letters.
        font = ImageFont.truetype(
            str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), 13
        )
        for index, (caption, kept) in enumerate(columns):
            left, top = index % across * width, index // across * band
            strip = Image.new("RGB", (width - _GAP, _CAPTION), "white")
            ImageDraw.Draw(strip).text((2, 1), caption, "black", font)
            grid.paste(strip, (left, top))
            for row, picture in enumerate(kept):
                grid.paste(picture, (left, top + _CAPTION + row * height))
        return grid


def _shown(pixels: Tensor) -> Image.Image:
    picture = to_picture(pixels if len(pixels) == 3 else pixels[: 3 if len(pixels) == 4 else 1])
    zoom = max(1, _MIN_SIDE // max(picture.size))
    picture = picture.resize(
        (picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST
    )
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return picture


def shared(gallery: Gallery | None, share_real_images: bool) -> Gallery | None:
    """``gallery``, if a report or wandb may show it."""
    return gallery if gallery and (gallery.is_synthetic or share_real_images) else None


def gallery_as_seen(
    data: Images, model: ImageModel, precision: Precision, is_synthetic: bool = False
) -> Gallery:
    """Evenly spaced images, under the class that ``model`` gives them."""
    count, has_classes = len(data.labels), model.kind.has_classes
    gallery = Gallery(model.classes, "seen as " if has_classes else "", is_synthetic=is_synthetic)
    with torch.no_grad(), frozen(model):
        for pixels in data.read(range(0, count, math.ceil(count / 24))).split(4):
            labels = torch.zeros(len(pixels), dtype=torch.long)
            if has_classes:
                labels = model.kind.scores(model(precision.from_uint8(pixels))).argmax(1).cpu()
            gallery.add(pixels.round().byte(), labels)
    return gallery
