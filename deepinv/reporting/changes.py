"""What the original and the compressed model made of the same images, as pictures and captions."""

from collections.abc import Sequence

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
Panel = tuple[Image.Image, str]


def _colour(label: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({label * 137 % 360}, 100%, 50%)")


def _picture(pixels: Tensor) -> Image.Image:
    picture = to_picture(pixels[: 3 if len(pixels) >= 3 else 1]).convert("RGB")
    size = (max(1, side * _SIDE // max(picture.size)) for side in picture.size)
    return picture.resize(tuple(size), Image.Resampling.NEAREST)  # type: ignore[arg-type]


def _panel(pixels: Tensor, shown: Shown, classes: Sequence[str], ground: int) -> Panel:
    def name(label: int) -> str:
        return classes[label] if label < len(classes) and classes[label] else f"#{label}"

    if shown.pixels is not None:
        return _picture(to_uint8(shown.pixels.nan_to_num(0).clamp(0, 1))), ""
    picture, words = _picture(pixels), [name(label) for label in shown.labels or ()]
    if shown.symbols is not None:
        return picture, f"“{''.join(map(name, shown.symbols))}”"
    if shown.mask is not None:
        mask = F.interpolate(shown.mask[None, None].float(), picture.size[::-1])[0, 0].long()
        colours = torch.tensor([_colour(label) for label in range(int(mask.max()) + 1)]).byte()
        cover = Image.fromarray((150 * (mask != ground)).byte().numpy())
        picture.paste(Image.fromarray(colours[mask].numpy()), mask=cover)
        words = [name(label) for label in mask.unique().tolist() if label != ground]
    zoom, pen = picture.width / pixels.shape[2], ImageDraw.Draw(picture)
    for *corners, score, label in [] if shown.boxes is None else shown.boxes.nan_to_num(0).tolist():
        left, top, right, bottom = (zoom * min(max(x, -_FAR), _FAR) for x in corners)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, _colour(int(label)), 2)
        words.append(f"{name(int(label))} {score:.2f}")
    if len(words) > _MAX_WORDS:
        words[_MAX_WORDS:] = ["…"]
    return picture, ", ".join(words) or "nothing"


def changes(examples: Sequence[Example], classes: Sequence[str]) -> list[tuple[Panel, ...]]:
    """For each example the image itself, the original's answer, and the result's."""
    masks = [before.mask.flatten() for _, before, _ in examples if before.mask is not None]
    ground = int(torch.cat(masks).mode().values) if masks else 0
    return [
        ((_picture(pixels), ""), *(_panel(pixels, answer, classes, ground) for answer in answers))
        for pixels, *answers in examples
    ]
