"""Open a folder of real images, in any layout, and check it against a model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from deepinv.errors import UserError, error_context, setting, warn
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import MODES, ImageFolder, find_images
from deepinv.images.idx import LabelledImages, has_idx_files, read_idx
from deepinv.images.labels import match_folders, names_a_class
from deepinv.images.provenance import is_run
from deepinv.models.class_names import ClassNames, plain
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.metadata import wordnet_ids

Split = Literal["train", "t10k"]

_IMAGE_FOLDERS = {"images", "imgs", "jpegimages"}


def check_channels(size: Sequence[int]) -> None:
    if size[0] not in MODES:
        raise UserError(f"image files have 1 to 4 channels, but the model takes {size[0]}")


def _from_idx(folder: Path, split: Split, model: ImageModel) -> LabelledImages:
    data = read_idx(folder, split)
    if (size := tuple(data.images.shape[1:])) != model.input_size:
        raise UserError(f"{folder} has images of size {size}, not {model.input_size}")
    if not model.kind.is_classifier:
        return data._replace(labels=torch.full_like(data.labels, -1))
    if (highest := int(data.labels.max())) >= len(model.classes):
        raise UserError(
            f"{folder} has label {highest}, but the model has {len(model.classes)} classes"
        )
    return data


def _unwrapped(folder: Path, names: ClassNames, labelled: bool) -> dict[str, list[Path]]:
    """``find_images`` below the folders that only wrap a data set, as in ``val/images/<class>``.

    One called ``images`` does so, beside masks or the like. So does one that has no neighbour.
    """
    found = find_images(folder)
    inner = [name for name in found if plain(name) in _IMAGE_FOLDERS]
    inner = inner or [name for name in found if name and len(found) == 1]
    if len(inner) != 1:
        return found
    if any(names_a_class(name, names) for name in found if name):
        below = find_images(folder / inner[0]) if labelled and len(found) == 1 else {}
        if len(below) > 1 and all(names_a_class(name, names) for name in below):
            raise UserError(
                f"both {folder / inner[0]} and the folders in it name classes. Give that folder "
                "itself, or take its images out of their subfolders"
            )
        return found
    if others := [path for name in found if name != inner[0] for path in found[name]]:
        warn(f"skipped {len(others)} image(s) outside {folder / inner[0]}, such as {others[0]}")
    return _unwrapped(folder / inner[0], names, labelled)


def _from_files(folder: Path, model: ImageModel, labelled: bool | None) -> ImageFolder:
    check_channels(model.input_size)
    if is_run(folder):
        if not (folder / "images").is_dir():
            raise UserError(
                f"{folder} is a run folder with no images. Only an inversion saves them"
            )
        folder /= "images"
    may_have_labels = model.kind.is_classifier if labelled is None else labelled
    found = _unwrapped(folder, ClassNames(model.classes), may_have_labels)
    if labelled is None:
        labelled = may_have_labels and list(found) != [""]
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

    def ids() -> Sequence[str]:
        return model.wordnet_ids or wordnet_ids(len(model.classes))

    match = partial(match_folders, classes=model.classes, wordnet_ids=ids)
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


def are_labels_guessed(data: Images, model: ImageModel) -> bool:
    """Whether the class folders name no class, so that they were taken in sorted order."""
    if isinstance(data, Subset):
        return are_labels_guessed(data.whole, model)
    names = ClassNames(model.classes)
    return isinstance(data, ImageFolder) and not any(names_a_class(k, names) for k in data.folders)


def read_eval_images(folder: Path | None, model: ImageModel, context: Context) -> Images | None:
    return (
        None
        if folder is None
        else read_images("eval_data", folder, "t10k", model, context, labelled=None)
    )
