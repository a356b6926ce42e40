"""Image files in a folder for each class: reading people's, and writing ours."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from deepinv.errors import UserError, error_context
from deepinv.images.bit_depth import range_of, to_8_bits
from deepinv.images.labels import folder_name
from deepinv.models.sources.preprocessing import Framing

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic"}
_SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heif", ".jp2", ".tga"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def to_uint8(images: Tensor) -> Tensor:
    return (images.detach().float().clamp(0, 1) * 255).round().byte()


def to_picture(pixels: Tensor) -> Image.Image:
    """From bytes of shape (C, H, W)."""
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def image_name(index: int) -> str:
    return f"{index:07d}.png"


def write_images(
    folder: Path, images: Tensor, labels: Tensor, start: int, classes: Sequence[str] | None
) -> None:
    """Save bytes as PNG files, numbered from ``start``: with ``classes``, in a folder for each."""
    for index, (pixels, label) in enumerate(zip(images, labels.tolist(), strict=True), start):
        path = folder / (folder_name(label, classes) if classes else "") / image_name(index)
        with error_context(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                to_picture(pixels).save(file, "PNG")
                file.flush()
                os.fsync(file.fileno())  # a checkpoint will count on it


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def find_images(folder: Path) -> dict[str, list[Path]]:
    """Image files at any depth, by the subfolder they are in; under "" if directly in it."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    found: dict[str, list[Path]] = {}
    for place, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(place)
        # A link to a folder above would list its images again and again.
        folders[:] = sorted(
            name
            for name in filter(_is_visible, folders)
            if not here.resolve().is_relative_to((here / name).resolve())
        )
        paths = [here / name for name in sorted(filter(_is_visible, files))]
        if paths := [path for path in paths if path.suffix.lower() in _SUFFIXES]:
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
        return cls([path for _, paths in groups for path in paths], labels, size, framing)

    def read(self, indices: Sequence[int]) -> Tensor:
        channels, height, width = self.size
        batch = np.empty((len(indices), height, width, channels), np.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for row, pixels in enumerate(threads.map(self._decode, indices)):
                batch[row] = pixels.reshape(height, width, channels)
        return torch.from_numpy(batch).permute(0, 3, 1, 2)

    def _decode(self, index: int) -> np.ndarray:
        channels, height, width = self.size
        with (
            error_context(f"cannot read {self.paths[index]}"),
            Image.open(self.paths[index]) as file,
        ):
            found = range_of(file)
            image = ImageOps.exif_transpose(file)
            if found:
                image = to_8_bits(image, found, lambda white: white == self._usual_white)
            # By way of RGBA, which takes every mode, a palette's transparency included.
            image = image.convert("RGBA").convert(MODES[channels])
            return np.asarray(self.framing.fit(image, height, width))

    @cached_property
    def _usual_white(self) -> int | None:
        """That of the first file of more than 8 bits which is bright enough to tell."""
        for path in self.paths:
            with error_context(f"cannot read {path}"), Image.open(path) as file:
                if (found := range_of(file)) and found.is_telling and found.white > 1:
                    return found.white
        return None
