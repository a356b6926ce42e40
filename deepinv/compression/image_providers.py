"""Images for a compression that need no synthesis: a folder, a tensor, or noise."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from deepinv.compression.holdout import drawn_set
from deepinv.compression.least_squares import Views
from deepinv.distributed.machine import local_ranks
from deepinv.errors import UserError, setting, warn
from deepinv.events.job import Job
from deepinv.execution.context import Context
from deepinv.execution.rng import RngKey
from deepinv.images.datasets import Images, fingerprint
from deepinv.images.folders import ImageFolder, to_uint8
from deepinv.images.gallery import Gallery, gallery_as_seen
from deepinv.images.idx import LabelledImages
from deepinv.images.loading import read_images
from deepinv.images.noise import noise_images, pink_noise
from deepinv.images.provenance import (
    MEASURED_FOLDER,
    are_synthetic,
    had_measured_targets,
    runs_behind,
)
from deepinv.models.image_model import ImageModel
from deepinv.options import Recipe
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.refinement import STEPS

_KEPT_IN_MEMORY = 2**31  # bytes
_PIXELS_AT_ONCE = 2**19


def check_memory(key: str, images: int, size: int, share: float, remedy: str) -> None:
    """Refuse to keep ``images`` of ``size`` bytes on each rank, beyond a ``share`` of the RAM."""
    needed = images * size * local_ranks()
    if needed > share * (memory := psutil.virtual_memory().total):
        raise UserError(
            f"{setting(key)}={images} needs {needed / 1e9:,.0f} GB of this machine's "
            f"{memory / 1e9:,.0f}. {remedy}"
        )


def check_calibration_memory(model: ImageModel, images: int) -> None:
    size = 2 * math.prod(model.input_size)  # the batches, and all of them joined
    check_memory("images", images, size, 0.5, "A few hundred are enough to calibrate on")


class ImageProvider:
    """An endless series of images for a compression to learn from or calibrate on."""

    source: str  # where the images come from, for the summary
    steps = 0  # how many of the job's steps ``prepare`` takes
    batch_size: float = 0  # the images in one of those
    made = 0  # how many images it synthesises beside the job's steps

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        """Images in [0, 1] for the global indices in ``shard``."""
        raise NotImplementedError

    def inputs(self) -> dict[str, list[Tensor]]:
        """By argument, what must not change before the job resumes."""
        return {}

    def prepare(self, job: Job) -> None:
        """Called on every rank before the first sample."""

    def improve(self, job: Job) -> None:
        """Called on every rank if the result fell short. It may add better images."""

    def refill(self, step: int) -> None:
        """Called on every rank before each of the student's steps."""

    def metrics(self) -> dict[str, Tensor | float]:
        return {}

    def gaps(self) -> dict[str, dict[str, float]]:
        """By set of images, the gap at each layer."""
        return {}

    def gallery(self) -> Gallery | None:
        return None

    def close(self) -> None:
        pass


def views_of(
    provider: ImageProvider,
    view: Callable[[Tensor, RngKey, slice], Tensor],
    model: ImageModel,
    context: Context,
    stream: str,
) -> Views:
    size = max(1, min(32, _PIXELS_AT_ONCE // math.prod(model.input_size[1:])))
    rng = context.rng.at(stream)
    return Views(lambda part: view(provider.sample(rng, part), rng, part), size, context.group)


class NoiseProvider(ImageProvider):
    """White noise, as a baseline."""

    source = "white noise"

    def __init__(self, model: ImageModel, context: Context) -> None:
        self._model, self._context = model, context

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return noise_images(self._model, rng, shard, self._context)


class PinkNoiseProvider(ImageProvider):
    """1/f noise, which has the spectrum of photographs and none of their content."""

    source = "1/f noise"

    def __init__(self, model: ImageModel, context: Context) -> None:
        self._size, self._precision = model.input_size, context.precision

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return self._precision.place(pink_noise(self._size, rng, shard))


class DrawnProvider(ImageProvider):
    """``count`` drawn images, refined for ``steps`` as far as the model and its gradient allow.

    Refinement covers an image with texture. So a quantizer gets half as many again as they were
    drawn, with the flat areas in which rounding errors add up.
    """

    source = "drawn shapes and strokes"

    def __init__(
        self,
        model: ImageModel,
        count: int,
        context: Context,
        guidance: Guidance,
        steps: int = STEPS,
    ) -> None:
        check_calibration_memory(model, count)
        self._model, self._count, self._context = model, count, context
        self._steps, self._targets, self._rounds = steps, guidance.targets, 0
        if guidance.basis(model):
            self.source += f", refined on {guidance.source(model)}"

    def _drawn(self, job: Job, stream: str, count: int, steps: int) -> LabelledImages:
        how: dict[str, Any] = {"steps": steps, "targets": self._targets, "progress": job.progress}
        how["micro_batch"] = getattr(job.plan.task, "micro_batch", None)
        return drawn_set(self._model, count, self._context, stream, **how)

    def prepare(self, job: Job) -> None:
        self.data = self._drawn(job, "own", self._count, self._steps)
        if job.plan.task.name == "quantize":
            self._add(self._drawn(job, "plain", -(-self._count // 2), 0))

    def _add(self, more: LabelledImages) -> None:
        self.data = LabelledImages(*map(torch.cat, zip(self.data, more, strict=True)))

    def improve(self, job: Job) -> None:
        self._rounds += 1
        self._add(self._drawn(job, f"own-{self._rounds}", self._count, max(STEPS, 2 * self._steps)))

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        """They take turns, so that a few views show as many of them as they can."""
        order = rng.permutation(len(self.data.images))
        chosen = order[torch.arange(shard.start, shard.stop) % len(order)]
        return self._context.precision.from_uint8(self.data.images[chosen])

    def gallery(self) -> Gallery:
        return gallery_as_seen(self.data, self._model, self._context.precision, is_synthetic=True)


class StoredProvider(ImageProvider):
    """Images that exist as bytes, and that ``argument`` named. Their labels are not used."""

    def __init__(self, data: Images, model: ImageModel, context: Context, argument: str) -> None:
        count, self._is_synthetic = len(data.labels), are_synthetic(data)
        if count * math.prod(model.input_size) <= _KEPT_IN_MEMORY:
            data = LabelledImages(data.read(range(count)), data.labels)
        self._data, self._model, self._precision = data, model, context.precision
        self._argument = argument
        self.source = "folder" if argument == "synthesis_data" else "real images"

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        chosen = rng.integers(shard, len(self._data.labels)).tolist()
        return self._precision.from_uint8(self._data.read(chosen))

    def inputs(self) -> dict[str, list[Tensor]]:
        return {self._argument: fingerprint(self._data)}

    def gallery(self) -> Gallery:
        return gallery_as_seen(self._data, self._model, self._precision, self._is_synthetic)


def _check_tensor(name: str, images: Tensor, model: ImageModel) -> None:
    if images.shape[1:] != model.input_size or not len(images):
        raise UserError(
            f"{name} has shape {tuple(images.shape)}, and the model takes one or more of size "
            f"{model.input_size}"
        )
    if not (images.is_floating_point() and images.min() >= 0 and images.max() <= 1):
        raise UserError(
            f"{name} holds {images.dtype} from {images.min():.3g} to {images.max():.3g}. Give "
            "floats in [0, 1], before any normalisation"
        )


class TensorProvider(ImageProvider):
    """The caller's own images, as they are."""

    source = "tensor"

    def __init__(self, images: Tensor, model: ImageModel, context: Context) -> None:
        _check_tensor("images", images, model)
        self._images, self._model, self._precision = images.detach(), model, context.precision

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return self._precision.place(self._images[rng.integers(shard, len(self._images))])

    def gallery(self) -> Gallery:
        pixels = to_uint8(self._images[:: math.ceil(len(self._images) / 24)])
        data = LabelledImages(pixels, torch.full([len(pixels)], -1))
        return gallery_as_seen(data, self._model, self._precision)


def read_own_images(given: Tensor | Path, model: ImageModel, context: Context) -> Images:
    if isinstance(given, Path):
        return read_images("own_images", given, "train", model, context, labelled=False)
    _check_tensor("own_images", given, model)
    return LabelledImages(to_uint8(given.detach()).cpu(), torch.full([len(given)], -1))


class MixedProvider(ImageProvider):
    """The images of ``rest``, with the user's ``own`` in the place of up to a quarter of them.

    Its gallery, which a report or wandb may show, has none of the user's own.
    """

    def __init__(
        self, rest: ImageProvider, own: Images, model: ImageModel, context: Context
    ) -> None:
        self._rest, self._own = rest, StoredProvider(own, model, context, "own_images")
        self._share = min(1 / 4, len(own.labels) / 32)  # a very few would be learnt by heart
        self.source = f"{rest.source}, and {len(own.labels):,} of your own"
        self.steps, self.batch_size, self.made = rest.steps, rest.batch_size, rest.made
        for name in ("prepare", "improve", "refill", "metrics", "gaps", "gallery", "close"):
            setattr(self, name, getattr(rest, name))

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        images, own = self._rest.sample(rng, shard), self._own.sample(rng.at("own"), shard)
        is_own = rng.at("is own").uniform(shard) < self._share
        return own.to(images).where(is_own.to(images.device).view(-1, 1, 1, 1), images)

    def inputs(self) -> dict[str, list[Tensor]]:
        return self._rest.inputs() | self._own.inputs()


def folder_provider(options: Recipe, model: ImageModel, context: Context) -> ImageProvider:
    name = setting("synthesis_data")
    if options.data is None:
        raise UserError(
            f"{setting('synthesis')}=folder needs the run folder of an inversion as {name}"
        )
    data = read_images("synthesis_data", options.data, "train", model, context, labelled=False)
    runs = runs_behind(data.paths) if isinstance(data, ImageFolder) else {None}
    if None in runs:
        warn(
            f"{name}={options.data} is not a run folder. The result is data-free only if its "
            "images are synthetic"
        )
    provider = StoredProvider(data, model, context, "synthesis_data")
    if any(had_measured_targets(run) for run in runs if run):
        provider.source = MEASURED_FOLDER
    return provider
