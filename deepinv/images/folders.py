"""Image files: reading people's, and writing ours, also as a calibration set."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from deepinv.errors import UserError, error_context
from deepinv.images.labels import folder_name
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.preprocessing import Framing

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic"}
_SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heif", ".jp2", ".tga"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


class _Range(NamedTuple):
    """The extremes in a file of more than 8 bits, and what would be white in one of its type."""

    low: float
    high: float
    white: int

    @property
    def is_valid(self) -> bool:
        """Resampling floats overshoots a little."""
        return -0.1 * self.white <= self.low and self.high <= 1.1 * self.white

    @property
    def is_telling(self) -> bool:
        """False of 12 or 14 bits in a 16-bit file, and of a dark picture, which look alike."""
        return self.is_valid and (self.white == 1 or self.high > self.white / 4)


def _range_of(file: Any) -> _Range | None:
    """That of a file that has just been opened, or ``None`` if it has 8 bits."""
    if file.mode == "F" or file.mode.startswith("I"):
        values = np.asarray(file)
        low, high = float(values.min()), float(values.max())
        return _Range(low, high, 65535 if file.mode != "F" else 1 if high <= 1.1 else 255)
    if re.search(r";16[BLN]", str(file.tile)):  # of colours, Pillow keeps the upper 8 bits
        values = np.asarray(file.convert("RGB"))
        return _Range(256 * int(values.min()), 256 * int(values.max()) + 255, 65535)
    return None


def _to_8_bits(
    image: Image.Image, found: _Range, is_usual_white: Callable[[int], bool]
) -> Image.Image:
    """``is_usual_white`` says whether other files show that a dim one is merely dark."""
    is_black = found.low == found.high == 0
    if not (found.is_telling or is_black or (found.is_valid and is_usual_white(found.white))):
        raise UserError(
            f"its values run from {found.low:g} to {found.high:g}, so it is unclear what is white. "
            "Scale the images to 0..255 in 8 bits, 0..65535 in 16 bits, or 0..1 in floats"
        )
    if len(image.getbands()) > 1:
        return image
    values = np.asarray(image, np.float64) * (255 / found.white)
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def to_uint8(images: Tensor) -> Tensor:
    return (images.detach().float().clamp(0, 1) * 255).round().byte()


def to_picture(pixels: Tensor) -> Image.Image:
    """From bytes of shape (C, H, W)."""
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def image_name(index: int) -> str:
    return f"{index:07d}.png"


def image_path(number: int, label: int, classes: Sequence[str] | None) -> str:
    """Where an image goes inside ``images/``: with ``classes``, in a folder for its own."""
    return f"{folder_name(label, classes)}/{image_name(number)}" if classes else image_name(number)


def png_bytes(pixels: Tensor) -> bytes:
    """From bytes of shape (C, H, W)."""
    buffer = BytesIO()
    to_picture(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write_durably(path: Path, content: bytes) -> None:
    """It is on the disk when this returns, since a checkpoint will count on it."""
    with error_context(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in _SUFFIXES


def leads_up(folder: Path, name: str) -> bool:
    """Whether ``name`` is a link to a folder above, whose files would be listed again and again."""
    return folder.resolve().is_relative_to((folder / name).resolve())


def visible_files(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder at any depth with the names of its files, all in sorted order."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for place, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(place)
        below = sorted(filter(is_visible, folders))
        folders[:] = [name for name in below if not leads_up(here, name)]
        yield here, sorted(filter(is_visible, files))


def find_images(folder: Path) -> dict[str, list[Path]]:
    """Image files at any depth, by the subfolder they are in; under "" if directly in it."""
    found: dict[str, list[Path]] = {}
    for here, names in visible_files(folder):
        if paths := list(filter(is_image, (here / name for name in names))):
            found.setdefault((*here.relative_to(folder).parts, "")[0], []).extend(paths)
    if not found:
        raise UserError(f"{folder} has neither image files nor IDX files")
    return found


@dataclass(frozen=True)
class ImageFolder:
    """Files that are decoded when asked for, and fitted to ``size`` by ``framing``."""

    paths: Sequence[Path]
    labels: Tensor
    size: tuple[int, int, int]
    framing: Framing = field(default_factory=Framing)
    folders: Sequence[str] = ()  # the names from which the labels come

    @classmethod
    def of(
        cls,
        found: dict[str, list[Path]],
        match: Callable[[Sequence[str]], Sequence[int]],
        size: tuple[int, int, int],
        framing: Framing,
    ) -> "ImageFolder":
        """Images in the order of their classes, whatever the folders are called."""
        groups = sorted(zip(match(list(found)), found.values(), strict=True))
        labels = torch.tensor([label for label, paths in groups for _ in paths])
        return cls(
            [path for _, paths in groups for path in paths], labels, size, framing, list(found)
        )

    def read(self, indices: Sequence[int]) -> Tensor:
        channels, height, width = self.size
        batch = np.empty((len(indices), height, width, channels), np.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for row, pixels in enumerate(threads.map(self._decode, indices)):
                batch[row] = pixels.reshape(height, width, channels)
        return torch.from_numpy(batch).permute(0, 3, 1, 2)

    def _source(self, index: int) -> Path | BytesIO:
        return self.paths[index]

    @contextmanager
    def _opened(self, index: int) -> Iterator[Image.Image]:
        with (
            error_context(f"cannot read {self.paths[index]}"),
            Image.open(self._source(index)) as file,
        ):
            yield file

    def _decode(self, index: int) -> np.ndarray:
        channels, height, width = self.size
        with self._opened(index) as file:
            found = _range_of(file)
            image = ImageOps.exif_transpose(file)
            if found:
                image = _to_8_bits(image, found, lambda white: white == self._usual_white)
            if image.mode != MODES[channels]:
                # By way of RGBA, which takes every mode, a palette's transparency included.
                image = image.convert("RGBA").convert(MODES[channels])
            return np.asarray(self.framing.fit(image, height, width))

    @cached_property
    def _usual_white(self) -> int | None:
        """That of the first file of more than 8 bits which is bright enough to tell."""
        for index in range(len(self.paths)):
            # A file that cannot be read is named when its own turn comes.
            with suppress(UserError), self._opened(index) as file:
                if (found := _range_of(file)) and found.is_telling and found.white > 1:
                    return found.white
        return None


def write_list(count: int, path: Path) -> None:
    """One image a line, relative to the list."""
    path.write_text("".join(f"images/{image_name(i)}\n" for i in range(count)), encoding="utf-8")


def write_array(count: int, model: ImageModel, layout: str, path: Path) -> None:
    """A result's images as the network takes them, in float32. They are streamed from ``images/``.

    ``path`` is a draft, in a folder of its own beside that.
    """
    folder = path.parents[1] / "images"
    files = [folder / image_name(index) for index in range(count)]
    data = ImageFolder(files, torch.full([count], -1), model.input_size)
    axes = [0, 2, 3, 1] if layout == "nhwc" else [0, 1, 2, 3]
    shape = tuple((count, *model.input_size)[axis] for axis in axes)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        for start in range(0, count, 64):
            images = data.read(range(start, min(start + 64, count))).to(model.mean) / 255
            file.write(model.normalise(images).permute(axes).cpu().numpy().astype("<f4").tobytes())
