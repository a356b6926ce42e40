"""Noise in the place of images: for baselines, and to try a model on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepinv.execution.context import Context
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.models.image_model import ImageModel

GREY = 0.45  # the mean brightness of photographs
_SPREAD = 0.22  # and its standard deviation


def noise_images(model: ImageModel, rng: RngKey, shard: slice, context: Context) -> Tensor:
    """White Gaussian noise with the mean and spread of the model's normalisation."""
    noise = context.precision.place(rng.normal(shard, model.input_size))
    return (noise * model.spread + model.mean).clamp(0, 1)


def pink_noise(
    size: Sequence[int], rng: RngKey, shard: slice, *, variety: float = 3.0, slope: float = 1.0
) -> Tensor:
    """1/f noise: the spectrum of photographs, with colour about a third as strong as brightness.

    Contrast and colour differ between images by up to the factor ``variety``, so that the ranges
    which they give a quantizer reach as far as a photograph's. A steeper ``slope`` is smoother.
    """
    channels, height, width = size
    white = rng.normal(shard, (channels + 1, height, width))
    return shaped_noise(white, rng, shard, variety=variety, slope=slope)


def shaped_noise(
    white: Tensor, rng: RngKey, shard: slice, *, variety: float, slope: float
) -> Tensor:
    """``pink_noise`` on the device of ``white``, whose extra first channel gives the brightness."""
    if not len(white):
        return white[:, 1:]
    height, width = white.shape[2:]
    rows, columns = torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)
    amplitude = 1 / torch.hypot(rows, columns).clamp(min=1 / max(height, width)) ** slope
    spectrum = torch.fft.rfft2(white) * to_device(amplitude, white.device)
    fields = torch.fft.irfft2(spectrum, (height, width))

    def factor(name: str) -> Tensor:
        exponents = 2 * rng.at(name).uniform(shard).float().view(-1, 1, 1, 1) - 1
        return to_device(variety**exponents, white.device)

    images = fields[:, :1] + fields[:, 1:] * factor("colour") / 3
    size_of_each = images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)
    return (GREY + _SPREAD * factor("contrast") * images / size_of_each).clamp(0, 1)


def example_images(model: ImageModel, context: Context) -> Tensor:
    """A small batch to trace or try a model on, the same on every rank."""
    return noise_images(model, context.rng.at("example"), slice(0, 3), context)
