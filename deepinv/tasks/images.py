"""The real images that the settings point at."""

from pathlib import Path
from typing import Literal

from deepinv import config
from deepinv.data.idx import LabelledImages, read_idx
from deepinv.errors import JobError
from deepinv.models import fashion
from deepinv.models.classifier import Classifier


def read_images(
    key: str, folder: Path, split: Literal["train", "t10k"], model: Classifier
) -> LabelledImages:
    """The images that the setting ``key`` points at, checked against ``model``."""
    try:
        data = read_idx(folder, split)
    except JobError as error:
        raise JobError(f"{key}: {error}") from error
    if (size := tuple(data.images.shape[1:])) != model.input_size:
        raise JobError(f"{key}={folder} has images of size {size}, not {model.input_size}")
    if (highest := int(data.labels.max())) >= len(model.classes):
        raise JobError(
            f"{key}={folder} has label {highest}, but the model has {len(model.classes)} classes"
        )
    return data


def evaluation_images(settings: config.Config, model: Classifier) -> LabelledImages | None:
    """Those of ``eval.data``. The bundled ones can only stand in for the bundled model."""
    bundled = fashion.TEST_IMAGES if settings.model.source == "fashion" else None
    folder = settings.eval.data or bundled
    return None if folder is None else read_images("eval.data", folder, "t10k", model)
