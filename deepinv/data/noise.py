"""Noise in the place of images: for baselines, and to try a model on."""

from torch import Tensor

from deepinv.core.context import Context
from deepinv.core.rng import RngKey
from deepinv.models.image_model import ImageModel


def noise_images(model: ImageModel, rng: RngKey, shard: slice, context: Context) -> Tensor:
    """Gaussian noise with the mean and spread of the model's normalisation."""
    noise = context.precision.place(rng.normal(shard, model.input_size))
    return (noise * model.std + model.mean).clamp(0, 1)


def example_images(model: ImageModel, context: Context) -> Tensor:
    """A small batch to trace or try a model on, the same on every rank."""
    return noise_images(model, context.rng.at("example"), slice(0, 3), context)
