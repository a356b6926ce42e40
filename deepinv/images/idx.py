"""Labelled images in the IDX files that Fashion-MNIST and its relatives come in."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepinv.errors import UserError


class LabelledImages(NamedTuple):
    """Bytes of shape (N, C, H, W), and N class indices."""

    images: Tensor
    labels: Tensor

    def read(self, indices: Sequence[int]) -> Tensor:
        return self.images[list(indices)]


def has_idx_files(folder: Path, split: str = "") -> bool:
    names = (path.name.lower() for path in (folder.iterdir() if folder.is_dir() else ()))
    return any(name.startswith(split) and re.search(r"idx\d.ubyte", name) for name in names)


def _find(folder: Path, stem: str) -> Path:
    """The file ``stem``, packed or not, in any letter case, with ``.idx`` for ``-idx`` too."""
    pattern = re.compile(stem.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))
    found = [path for path in found if path.is_file()]
    if not found:
        raise UserError(f"{folder} has no file {stem}.gz or {stem}")
    return found[0]


def _read(path: Path, dimensions: int) -> Tensor:
    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot unpack {path}: {error}") from error
    header = 4 + 4 * dimensions
    if len(data) < header or data[:4] != bytes([0, 0, 8, dimensions]):
        raise UserError(f"{path} is not an IDX file of bytes with {dimensions} dimension(s)")
    shape = np.frombuffer(data, ">u4", dimensions, offset=4).tolist()
    if len(data) - header != math.prod(shape) or 0 in shape:
        raise UserError(f"{path} declares shape {shape}, but holds {len(data) - header} values")
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header).reshape(shape))


def read_idx(folder: Path, split: Literal["train", "t10k"]) -> LabelledImages:
    try:
        images = _read(_find(folder, f"{split}-images-idx3-ubyte"), 3)
        labels = _read(_find(folder, f"{split}-labels-idx1-ubyte"), 1)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    if len(images) != len(labels):
        raise UserError(f"{folder} has {len(images)} {split} images, but {len(labels)} labels")
    return LabelledImages(images[:, None], labels.long())
