"""Fidelity: how closely a compressed model agrees with its original, from 0 to 100."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.core.context import Context
from deepinv.core.modules import frozen
from deepinv.data.crops import random_crops
from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import oom_hint, setting
from deepinv.models.image_model import ImageModel

_PIXELS_AT_ONCE = 2**21


class Agreement(NamedTuple):
    """The fidelity, and for labelled images the top-1 of the compressed model and the original."""

    fidelity: float
    accuracy: float | None
    reference_accuracy: float | None


@torch.no_grad()
def measure_agreement(
    model: nn.Module,
    reference: ImageModel,
    batches: Iterable[tuple[Tensor, Tensor | None]],
    context: Context,
) -> Agreement:
    """Over every rank's own ``batches`` of images and labels. Every rank must call this."""
    counts, correct = [], torch.zeros(3, dtype=torch.long)
    with frozen(model), frozen(reference), oom_hint(setting("eval_batch_size")):
        for images, labels in batches:
            if len(images):
                outputs = model(images), reference(images)
                counts.append(reference.kind.agreement(*outputs).double().sum(0).cpu())
                if labels is not None and (labels >= 0).all():
                    hits = [int((one.argmax(1) == labels).sum()) for one in outputs]
                    correct += torch.tensor([*hits, len(labels)])
    ranks = all_gather_objects((counts, correct), context.world.host_group)
    total = torch.stack([one for own, _ in ranks for one in own]).sum(0)
    *hits, labelled = torch.stack([own for _, own in ranks]).sum(0).tolist()
    accuracy, reference_accuracy = (100 * one / labelled if labelled else None for one in hits)
    return Agreement(
        float(reference.kind.fidelity(total).nan_to_num(0)), accuracy, reference_accuracy
    )


def held_back_crops(
    pixels: Tensor, model: ImageModel, context: Context, *, flip: bool, batch_size: int
) -> Iterator[tuple[Tensor, None]]:
    """This rank's batches of crops of the images in ``pixels``, which are bytes.

    Whole synthetic images are so clear that even a ruined model agrees on them.
    """
    area = math.prod(model.input_size[1:])
    count = min(16 * len(pixels), max(len(pixels), model.kind.crops * 256**2 // max(area, 256**2)))
    size, group = max(1, min(batch_size, _PIXELS_AT_ONCE // area)), context.group
    for start in range(group.rank * size, count, group.size * size):
        span = slice(start, min(start + size, count))
        images = context.precision.from_uint8(
            pixels[torch.arange(span.start, span.stop) % len(pixels)]
        )
        yield random_crops(images, context.rng.at("held-back crops"), span, flip=flip), None
