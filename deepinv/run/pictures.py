"""Grids of images, a column for each class."""

from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

_CAPTION, _GAP, _MIN_SIDE = 18, 2, 84


def _picture(image: Tensor) -> Image.Image:
    pixels = (image.float().clamp(0, 1) * 255).round().byte().cpu()
    pixels = pixels if len(pixels) == 3 else pixels[:1].expand(3, -1, -1)
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def class_grid(
    images: Tensor, labels: Tensor, names: Sequence[str], rows: int = 6, columns: int = 10
) -> Image.Image:
    """The first images, in [0, 1], of the first classes present, under their names."""
    classes = labels.unique()[:columns].tolist()
    members = [images[labels == label][:rows] for label in classes]
    zoom = max(1, _MIN_SIDE // max(images.shape[2:]))
    height, width = (side * zoom for side in images.shape[2:])
    size = len(classes) * (width + _GAP), _CAPTION + max(map(len, members)) * (height + _GAP)
    grid = Image.new("RGB", size, "white")
    for column, (label, group) in enumerate(zip(classes, members, strict=True)):
        left = column * (width + _GAP)
        caption = Image.new("RGB", (width, _CAPTION), "white")
        ImageDraw.Draw(caption).text((2, 1), names[label], fill="black", font_size=13)
        grid.paste(caption, (left, 0))
        for row, image in enumerate(group):
            picture = _picture(image).resize((width, height), Image.Resampling.NEAREST)
            grid.paste(picture, (left, _CAPTION + row * (height + _GAP)))
    return grid
