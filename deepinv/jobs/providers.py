"""Choose where a compression's images come from."""

from typing import Any

from torch import Tensor

from deepinv.compression.baselines import Baselines
from deepinv.compression.image_providers import (
    ImageProvider,
    PinkNoiseProvider,
    TensorProvider,
    folder_provider,
)
from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.models.image_model import ImageModel
from deepinv.options import ImagesFromFolder, JobOptions
from deepinv.synthesis.guidance import Guidance


def split_images(images: Any) -> tuple[Any, Tensor | None]:
    """The argument ``images`` as a count to synthesise, and as a tensor to use."""
    return (None, images) if isinstance(images, Tensor) else (images, None)


def warn_of_pink_noise() -> None:
    warn(
        "the model has neither BatchNorm statistics nor classes, so its images are 1/f noise. "
        f"{setting('prior')}= borrows another network's statistics"
    )


def existing_images(
    given: Tensor | None,
    baselines: Baselines,
    model: ImageModel,
    options: JobOptions,
    guidance: Guidance,
    context: Context,
) -> ImageProvider | None:
    """The images that stand in for synthesis, if any: a control's, a tensor, or a folder.

    A model that offers nothing to synthesise from gets 1/f noise.
    """
    folder = options.synthesis if isinstance(options.synthesis, ImagesFromFolder) else None
    if given is not None and (baselines.own or folder):
        raise UserError("images is a tensor, so neither a control nor a folder can replace it")
    provider = baselines.own
    with context.world.sync_errors():
        if given is not None:
            provider = TensorProvider(given, model, context)
        elif provider is None and folder is not None:
            provider = folder_provider(folder, model, context)
    if provider is None and guidance.basis(model) is None:
        warn_of_pink_noise()
        provider = PinkNoiseProvider(model, context)
    return provider
