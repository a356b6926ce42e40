"""Open a folder of real images, in any layout, and check it against a model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from deepinv.errors import UserError, error_context, setting, warn
from deepinv.execution.context import Context
from deepinv.images.datasets import Images
from deepinv.images.folders import MODES, ImageFolder, find_images
from deepinv.images.idx import LabelledImages, has_idx_files, read_idx
from deepinv.images.labels import match_folders
from deepinv.images.provenance import is_run
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.metadata import wordnet_ids

Split = Literal["train", "t10k"]


def check_channels(model: ImageModel) -> None:
    if model.input_size[0] not in MODES:
        raise UserError(
            f"image files have 1 to 4 channels, but the model takes {model.input_size[0]}"
        )


def _from_idx(folder: Path, split: Split, model: ImageModel) -> LabelledImages:
    data = read_idx(folder, split)
    if (size := tuple(data.images.shape[1:])) != model.input_size:
        raise UserError(f"{folder} has images of size {size}, not {model.input_size}")
    if model.kind.name != "classification":
        return data._replace(labels=torch.full_like(data.labels, -1))
    if (highest := int(data.labels.max())) >= len(model.classes):
        raise UserError(
            f"{folder} has label {highest}, but the model has {len(model.classes)} classes"
        )
    return data


def _from_files(folder: Path, model: ImageModel, labelled: bool | None) -> ImageFolder:
    check_channels(model)
    if is_run(folder):
        if not (folder / "images").is_dir():
            raise UserError(
                f"{folder} is a run folder with no images. Only an inversion saves them"
            )
        folder /= "images"
    found = find_images(folder)
    if labelled is None:
        labelled = model.kind.name == "classification" and list(found) not in ([""], ["images"])
    if not labelled:
        return ImageFolder.of(
            found, lambda names: [-1] * len(names), model.input_size, model.framing
        )
    if list(found) == [""]:
        raise UserError(
            f"the images in {folder} have no labels. Put them in a folder for each class"
        )
    if loose := found.pop("", None):
        warn(f"skipped {len(loose)} image(s) outside the class folders, such as {loose[0]}")

    def match(names: Sequence[str]) -> list[int]:
        return match_folders(names, model.classes, partial(wordnet_ids, len(model.classes)))

    return ImageFolder.of(found, match, model.input_size, model.framing)


def read_images(
    argument: str,
    folder: Path,
    split: Split,
    model: ImageModel,
    context: Context,
    *,
    labelled: bool | None = True,
    streamed: bool = False,
) -> Images:
    """The images that ``argument`` points at, checked against ``model``.

    With ``labelled=None`` they have labels where the folders and the model's kind allow.
    Files may be used late in a job, so unless they are ``streamed`` at once, each rank first
    decodes its share of them.
    """
    with error_context(setting(argument)):
        if has_idx_files(folder):
            return _from_idx(folder, split, model)
        data = _from_files(folder, model, labelled)
        if not streamed:
            own = range(len(data.labels))[context.group.shard(len(data.labels))]
            for start in range(0, len(own), 64):
                data.read(own[start : start + 64])
        return data


def read_eval_images(folder: Path | None, model: ImageModel, context: Context) -> Images | None:
    return (
        None
        if folder is None
        else read_images("eval_data", folder, "t10k", model, context, labelled=None)
    )
