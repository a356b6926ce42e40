"""What the original and the compressed model made of the same images, as pictures and captions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from deepinv.evaluation.fidelity import Example
from deepinv.images.folders import to_picture, to_uint8
from deepinv.models.outputs.kind import Shown

_SIDE = 256  # of a panel, in pixels
_FAR = 1e4  # a corner beyond this is outside any picture, and could overflow the pen
_MAX_WORDS = 8  # in a caption
_MASK_OPACITY = 150  # of 255

_ClassName = Callable[[int], str]


class Panel(NamedTuple):
    """A cell of the report's table. An answer that draws nothing on the image has no picture."""

    picture: Image.Image | None
    caption: str


def _colour(label: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({label * 137 % 360}, 100%, 50%)")


def _picture(pixels: Tensor) -> Image.Image:
    picture = to_picture(pixels[: 3 if len(pixels) >= 3 else 1]).convert("RGB")
    size = (max(1, side * _SIDE // max(picture.size)) for side in picture.size)
    return picture.resize(tuple(size), Image.Resampling.NEAREST)  # type: ignore[arg-type]


def _caption(words: list[str]) -> str:
    if len(words) > _MAX_WORDS:
        words = [*words[:_MAX_WORDS], "…"]
    return ", ".join(words) or "nothing"


def _with_mask(pixels: Tensor, mask: Tensor, name: _ClassName, background: int) -> Panel:
    picture = _picture(pixels)
    mask = F.interpolate(mask[None, None].float(), picture.size[::-1])[0, 0].long()
    colours = torch.tensor([_colour(label) for label in range(int(mask.max()) + 1)]).byte()
    cover = Image.fromarray((_MASK_OPACITY * (mask != background)).byte().numpy())
    picture.paste(Image.fromarray(colours[mask].numpy()), mask=cover)
    words = [name(label) for label in mask.unique().tolist() if label != background]
    return Panel(picture, _caption(words))


def _with_boxes(pixels: Tensor, boxes: Tensor, name: _ClassName) -> Panel:
    picture = _picture(pixels)
    zoom, pen = picture.width / pixels.shape[2], ImageDraw.Draw(picture)
    words = []
    for *corners, score, label in boxes.nan_to_num(0).tolist():
        left, top, right, bottom = (zoom * min(max(x, -_FAR), _FAR) for x in corners)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, _colour(int(label)), 2)
        words.append(f"{name(int(label))} {score:.2f}")
    return Panel(picture, _caption(words))


def _in_words(shown: Shown, name: _ClassName) -> str:
    if shown.symbols is not None:
        return f"“{''.join(map(name, shown.symbols))}”"
    if shown.values is not None:
        return _caption([f"{value:.4g}" for value in shown.values])
    labels = _caption([name(label) for label in shown.labels or ()])
    return labels if shown.confidence is None else f"{labels}, {shown.confidence:.0%} sure"


def _answer(pixels: Tensor, shown: Shown, name: _ClassName, background: int) -> Panel:
    if shown.pixels is not None:
        return Panel(_picture(to_uint8(shown.pixels.nan_to_num(0).clamp(0, 1))), "")
    if shown.mask is not None:
        return _with_mask(pixels, shown.mask, name, background)
    if shown.boxes is not None:
        return _with_boxes(pixels, shown.boxes, name)
    return Panel(None, _in_words(shown, name))


def changes(examples: Sequence[Example], classes: Sequence[str]) -> list[tuple[Panel, ...]]:
    """For each example the image itself, the original's answer, and the result's."""

    def name(label: int) -> str:
        return classes[label] if label < len(classes) and classes[label] else f"#{label}"

    masks = [before.mask.flatten() for _, before, _ in examples if before.mask is not None]
    background = int(torch.cat(masks).mode().values) if masks else 0
    return [
        (
            Panel(_picture(pixels), ""),
            _answer(pixels, before, name, background),
            _answer(pixels, after, name, background),
        )
        for pixels, before, after in examples
    ]
