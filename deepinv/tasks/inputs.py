"""Turn settings into the models and images that a task starts from."""

from pathlib import Path
from typing import Literal

from deepinv import config
from deepinv.data.idx import LabelledImages, read_idx
from deepinv.errors import JobError
from deepinv.models import fashion
from deepinv.models.classifier import Classifier
from deepinv.models.weights import load_weights
from deepinv.runtime.context import Context


def build_model(role: str, options: config.Model, context: Context) -> Classifier:
    """The model under the key ``role``, with the same initial weights on every rank."""
    context.draws.at("weights", role).seed_torch()
    model = context.place(fashion.build(options.name, options.dropout))
    if options.weights is not None:
        load_weights(model.network, options.weights)
    elif options.pretrained:
        if options.name != "teacher":
            raise JobError(
                f"{role}.pretrained=true: no weights are bundled for {role}.name={options.name}. "
                f"Give {role}.weights"
            )
        load_weights(model.network, fashion.TEACHER_WEIGHTS)
    return model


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


def evaluation_images(options: config.Eval, model: Classifier) -> LabelledImages:
    return read_images("eval.data", options.data or fashion.TEST_IMAGES, "t10k", model)
