"""A calibration set in the two forms that other toolchains read: a list of files, and an array."""

from pathlib import Path

import numpy as np
import torch

from deepinv.images.folders import ImageFolder, image_name
from deepinv.models.image_model import ImageModel


def write_list(count: int, path: Path) -> None:
    """One image a line, relative to the list."""
    path.write_text("".join(f"images/{image_name(i)}\n" for i in range(count)), encoding="utf-8")


def write_array(folder: Path, count: int, model: ImageModel, layout: str, path: Path) -> None:
    """The images in ``folder`` as the network takes them, in float32. They are streamed."""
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
