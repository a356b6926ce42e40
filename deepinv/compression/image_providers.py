"""The images that a compression learns from or calibrates on: a fixed set, or noise.

The third kind, which grows while a student trains, is in ``replay_pool.py``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from deepinv.compression.least_squares import Views
from deepinv.distributed.group import Group
from deepinv.distributed.machine import local_ranks
from deepinv.errors import UserError, setting
from deepinv.execution.context import Context
from deepinv.execution.precision import to_device
from deepinv.execution.progress import Metrics
from deepinv.execution.rng import RngKey
from deepinv.images.datasets import Images
from deepinv.images.gallery import Gallery, gallery_as_seen
from deepinv.images.idx import LabelledImages
from deepinv.images.noise import noise_images, pink_noise
from deepinv.models.image_model import ImageModel

_MAX_CACHED_BYTES = 2**31  # up to which image files are decoded only once
_PIXELS_AT_ONCE = 2**19  # in a batch of views for a fit
# The user's own images take the place of at most this share of the others. A very few would be
# learnt by heart, so each counts for at most one in 32.
_MAX_OWN_SHARE = 1 / 4
_MAX_SHARE_PER_OWN_IMAGE = 1 / 32


def check_memory(key: str, images: int, bytes_each: float, share: float, remedy: str) -> None:
    """Refuse ``images`` that take ``bytes_each`` on every rank, beyond a ``share`` of the RAM."""
    needed = images * bytes_each * local_ranks()
    memory = psutil.virtual_memory().total
    if needed > share * memory:
        raise UserError(
            f"{setting(key)}={images} needs {needed / 1e9:,.0f} GB of this machine's "
            f"{memory / 1e9:,.0f}. {remedy}"
        )


def unlabelled(pixels: Tensor) -> LabelledImages:
    return LabelledImages(pixels, torch.full([len(pixels)], -1))


def checked_tensor(name: str, images: Tensor, model: ImageModel) -> LabelledImages:
    """The caller's ``images`` in [0, 1], on the scale of bytes but not rounded."""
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
    return unlabelled((255 * images.detach()).cpu())


class ImageProvider:
    """An endless series of images."""

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        """Images in [0, 1] for the global indices in ``shard``."""
        raise NotImplementedError

    def refill(self, step: int) -> None:
        """Called on every rank before each of a student's steps."""

    def metrics(self) -> Metrics:
        return {}

    def gallery(self) -> Gallery | None:
        return None


@dataclass
class NoiseImages(ImageProvider):
    """A baseline: white noise, or 1/f noise, which has the spectrum of photographs."""

    model: ImageModel
    context: Context
    is_pink: bool = False

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        if self.is_pink:
            return self.context.precision.place(pink_noise(self.model.input_size, rng, shard))
        return noise_images(self.model, rng, shard, self.context)


class FixedImages(ImageProvider):
    """A set of images, whose labels are not used.

    Samples are drawn from it at random. Drawn ``without_replacement``, a few samples show as many
    of the images as they can.
    """

    def __init__(
        self,
        data: Images,
        model: ImageModel,
        context: Context,
        *,
        is_synthetic: bool,
        without_replacement: bool = False,
    ) -> None:
        count = len(data.labels)
        is_in_memory = isinstance(data, LabelledImages)
        if not is_in_memory and count * math.prod(model.input_size) <= _MAX_CACHED_BYTES:
            data = LabelledImages(data.read(range(count)), data.labels)
        self.data, self._model, self._precision = data, model, context.precision
        self._is_synthetic, self._without_replacement = is_synthetic, without_replacement

    def extend(self, pixels: Tensor) -> None:
        self.data = unlabelled(torch.cat((self.data.read(range(len(self.data.labels))), pixels)))

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        count = len(self.data.labels)
        if self._without_replacement:
            chosen = rng.permutation(count)[torch.arange(shard.start, shard.stop) % count]
        else:
            chosen = rng.integers(shard, count)
        return self._precision.from_uint8(self.data.read(chosen.tolist()))

    def gallery(self) -> Gallery:
        return gallery_as_seen(self.data, self._model, self._precision, self._is_synthetic)


@dataclass(frozen=True)
class TrainingImages:
    """The images of a ``provider``, with the user's ``own`` in the place of some.

    The provider's gallery, which a report or wandb may show, has none of the user's own.
    """

    provider: ImageProvider
    own: FixedImages | None = None

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        images = self.provider.sample(rng, shard)
        if self.own is None:
            return images
        share = min(_MAX_OWN_SHARE, _MAX_SHARE_PER_OWN_IMAGE * len(self.own.data.labels))
        is_own = to_device(rng.at("is own").uniform(shard) < share, images.device)
        return torch.where(is_own.view(-1, 1, 1, 1), self.own.sample(rng.at("own"), shard), images)

    def views(
        self,
        view: Callable[[Tensor, RngKey, slice], Tensor],
        size: tuple[int, ...],
        rng: RngKey,
        ranks: Group,
    ) -> Views:
        """Batches of augmented images of ``size``, for a fit that ``ranks`` share."""
        batch_size = max(1, min(32, _PIXELS_AT_ONCE // math.prod(size[1:])))
        return Views(lambda part: view(self.sample(rng, part), rng, part), batch_size, ranks)
