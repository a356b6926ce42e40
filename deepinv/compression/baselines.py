"""The images of a compression's controls, and the real images that each result may be scored on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, Subset
from deepinv.images.idx import has_idx_files
from deepinv.images.loading import read_images
from deepinv.models.image_model import ImageModel

_READ_AT_ONCE = 256  # images


def _digests(data: Images, context: Context) -> list[bytes]:
    """One for each image's pixels. The ranks share the reading."""
    count = len(data.labels)
    local = range(count)[context.group.shard(count)]
    digests = []
    with context.world.sync_errors():
        for start in range(0, len(local), _READ_AT_ONCE):
            for pixels in data.read(local[start : start + _READ_AT_ONCE]):
                content = pixels.round().byte().numpy().tobytes()
                digests.append(hashlib.blake2b(content, digest_size=12).digest())
    return [digest for rank in all_gather_objects(digests, context.group) for digest in rank]


def _without(data: Images, excluded: list[bytes], context: Context) -> Images:
    """``data`` without the images of the ``excluded`` digests, whatever their files are called."""
    known = set(excluded)
    digests = _digests(data, context)
    return Subset(data, [index for index, digest in enumerate(digests) if digest not in known])


def without_learned_images(
    eval_images: Images, learned: Images, argument: str, context: Context, *, has_metric: bool
) -> Images:
    """``eval_images`` without the ``learned`` ones, given as ``argument``. All ranks call this.

    A metric of the user's reads the whole folder, so with one any overlap is an error.
    """
    rest = _without(eval_images, _digests(learned, context), context)
    overlap = len(eval_images.labels) - len(rest.labels)
    if not overlap:
        return eval_images
    eval_data = setting("eval_data")
    finding = f"{overlap} image(s) in {eval_data} are also in {setting(argument)}"
    if has_metric or not len(rest.labels):
        raise UserError(f"{finding}, which must not be scored. Give other images as {eval_data}")
    warn(f"{finding}, and are not scored")
    return rest


def _at_most(count: int | None, data: Images, context: Context) -> Images:
    if count is None or count >= len(data.labels):
        return data
    return Subset(data, context.rng.at("control").permutation(len(data.labels))[:count].tolist())


@dataclass(frozen=True)
class RealControl:
    """The real ``images`` that a control learns from, and the ``unseen`` ones to score it on."""

    images: Images
    unseen: Images | None


def real_control(
    model: ImageModel,
    context: Context,
    *,
    folder: Path | None,
    eval_folder: Path | None,
    eval_images: Images | None,
    count: int | None,
) -> RealControl | None:
    """Up to ``count`` images, if there are any to be had. Every rank must call this.

    They come from ``folder``, or else from the training split of ``eval_folder``, or else they are
    half of ``eval_images``.
    """
    with context.world.sync_errors():
        if folder is not None:
            images = read_images(
                "data", folder, "train", model, context, labelled=False, streamed=True
            )
        elif eval_folder is not None and has_idx_files(eval_folder, "train"):
            images = read_images("eval_data", eval_folder, "train", model, context)
        elif eval_images is not None and len(eval_images.labels) > 1:
            half = len(eval_images.labels) // 2  # ``_at_most`` picks them, and the rest is unseen
            images, count = eval_images, min(half, count or half)
        else:
            return None
    images = _at_most(count, images, context)
    digests = _digests(images, context)  # which also finds a damaged file before the work
    if eval_images is None:
        return RealControl(images, None)
    unseen = _without(eval_images, digests, context)
    if not len(unseen.labels):
        raise UserError(
            f"every image in {setting('eval_data')} is one that the real control would "
            f"learn from. Give other images as {setting('data')}, or drop it to let the "
            f"controls split {setting('eval_data')}"
        )
    return RealControl(images, unseen)
