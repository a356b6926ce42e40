"""The real images that the settings point at, and the noise that stands in as a control."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from deepinv import config
from deepinv.data.folders import MODES, ImageFolder, find_images
from deepinv.data.idx import LabelledImages, has_idx_files, read_idx
from deepinv.data.images import Images
from deepinv.data.labels import match_folders
from deepinv.errors import JobError, blaming, warn
from deepinv.models import fashion
from deepinv.models.classifier import Classifier
from deepinv.models.sources import wordnet_ids
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws

Split = Literal["train", "t10k"]


def check_channels(model: Classifier) -> None:
    if model.input_size[0] not in MODES:
        raise JobError(
            f"image files have 1 to 4 channels, but the model takes {model.input_size[0]}"
        )


def _from_idx(folder: Path, split: Split, model: Classifier) -> LabelledImages:
    data = read_idx(folder, split)
    if (size := tuple(data.images.shape[1:])) != model.input_size:
        raise JobError(f"{folder} has images of size {size}, not {model.input_size}")
    if (highest := int(data.labels.max())) >= len(model.classes):
        raise JobError(
            f"{folder} has label {highest}, but the model has {len(model.classes)} classes"
        )
    return data


def _is_run(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("config.yaml", "metrics.jsonl"))


def is_from_inversion(folder: Path) -> bool:
    return _is_run(folder) or (folder.name == "images" and _is_run(folder.parent))


def _from_files(folder: Path, model: Classifier, labelled: bool) -> ImageFolder:
    check_channels(model)
    if _is_run(folder):
        if not (folder / "images").is_dir():
            raise JobError(f"{folder} is a run folder with no images. Only task=invert saves them")
        folder /= "images"
    found = find_images(folder)
    if not labelled:
        return ImageFolder.of(found, lambda names: [-1] * len(names), model.input_size, model.crop)
    if list(found) == [""]:
        raise JobError(
            f"the images in {folder} have no labels. Put them in a folder for each class"
        )
    if loose := found.pop("", None):
        warn(f"skipped {len(loose)} image(s) outside the class folders, such as {loose[0]}")

    def match(names: Sequence[str]) -> list[int]:
        return match_folders(names, model.classes, partial(wordnet_ids, len(model.classes)))

    return ImageFolder.of(found, match, model.input_size, model.crop)


def read_images(
    key: str,
    folder: Path,
    split: Split,
    model: Classifier,
    context: Context,
    *,
    labelled: bool = True,
    streamed: bool = False,
) -> Images:
    """The images that the setting ``key`` points at, checked against ``model``.

    Files may be used late in a job, so unless they are ``streamed`` at once, each rank first
    decodes its share of them.
    """
    with blaming(key):
        if has_idx_files(folder):
            return _from_idx(folder, split, model)
        data = _from_files(folder, model, labelled)
        if not streamed:
            own = range(len(data.labels))[context.group.shard(len(data.labels))]
            for start in range(0, len(own), 64):
                data.read(own[start : start + 64])
        return data


def evaluation_folder(settings: config.Config) -> Path | None:
    """``eval.data``. The bundled images can only stand in for the bundled model."""
    bundled = fashion.TEST_IMAGES if settings.model.source == "fashion" else None
    return settings.eval.data or bundled


def evaluation_images(
    settings: config.Config, model: Classifier, context: Context
) -> Images | None:
    folder = evaluation_folder(settings)
    return None if folder is None else read_images("eval.data", folder, "t10k", model, context)


def noise_images(model: Classifier, draws: Draws, shard: slice, context: Context) -> Tensor:
    """Gaussian noise with the mean and spread of the model's normalisation."""
    noise = context.precision.place(draws.normal(shard, model.input_size))
    return (noise * model.std + model.mean).clamp(0, 1)


def example_images(model: Classifier, context: Context) -> Tensor:
    """A small batch to trace or try a model on, the same on every rank."""
    return noise_images(model, context.draws.at("example"), slice(0, 3), context)
