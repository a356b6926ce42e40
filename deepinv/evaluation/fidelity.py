"""Fidelity: how closely a compressed model agrees with its original, from 0 to 100."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import oom_hint, setting
from deepinv.execution.context import Context
from deepinv.images.views import random_crops
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output

_PIXELS_AT_ONCE = 2**21
# On real images, ResNet-20's two best logits were within 1 on 4%, and MobileNetV3's on 30%.
_CLOSE_MARGIN, _CLOSE_CALLS_PER_DECADE = 1.0, 0.05


class Agreement(NamedTuple):
    """The fidelity, and for labelled images the top-1 of the compressed model and the original.

    ``close_calls`` is the share of images on which an original classifier nearly chose otherwise.
    """

    fidelity: float
    accuracy: float | None
    reference_accuracy: float | None
    close_calls: float = 0.0


def _close_calls(model: ImageModel, output: Output) -> int:
    if not model.kind.is_classifier:
        return 0
    best, second = model.kind.scores(output).topk(2).values.unbind(1)
    return int((best - second < _CLOSE_MARGIN).sum())


@torch.no_grad()
def measure_agreement(
    model: nn.Module,
    reference: ImageModel,
    batches: Iterable[tuple[Tensor, Tensor | None]],
    context: Context,
) -> Agreement:
    """Over every rank's own ``batches`` of images and labels. Every rank must call this."""
    counts, tally = [], torch.zeros(5, dtype=torch.long)
    with frozen(model), frozen(reference), oom_hint(setting("eval_batch_size")):
        for images, labels in batches:
            if len(images):
                outputs = model(images), reference(images)
                counts.append(reference.kind.agreement(*outputs).double().sum(0).cpu())
                tally[3:] += torch.tensor([_close_calls(reference, outputs[1]), len(images)])
                if labels is not None and (labels >= 0).all():
                    hits = [int((one.argmax(1) == labels).sum()) for one in outputs]
                    tally[:3] += torch.tensor([*hits, len(labels)])
    ranks = all_gather_objects((counts, tally), context.world.host_group)
    total = torch.stack([one for own, _ in ranks for one in own]).sum(0)
    *hits, labelled, close, seen = torch.stack([own for _, own in ranks]).sum(0).tolist()
    accuracy, reference_accuracy = (100 * one / labelled if labelled else None for one in hits)
    fidelity = float(reference.kind.fidelity(total).nan_to_num(0))
    return Agreement(fidelity, accuracy, reference_accuracy, close / seen)


def held_back_crops(
    pixels: Tensor,
    model: ImageModel,
    context: Context,
    *,
    flip: bool,
    batch_size: int,
    blend: bool = False,
) -> Iterator[tuple[Tensor, None]]:
    """This rank's batches of crops of the images in ``pixels``, which are bytes.

    Whole synthetic images are so clear that even a ruined model agrees on them. With ``blend``, up
    to half of each crop comes from another image, which makes it less clear still.
    """
    area = math.prod(model.input_size[1:])
    count = min(16 * len(pixels), max(len(pixels), model.kind.crops * 256**2 // max(area, 256**2)))
    size, group = max(1, min(batch_size, _PIXELS_AT_ONCE // area)), context.group

    def crops(span: slice, offset: int, name: str) -> Tensor:
        chosen = pixels[(offset + torch.arange(span.start, span.stop)) % len(pixels)]
        images = context.precision.from_uint8(chosen)
        return random_crops(images, context.rng.at(name), span, flip=flip)

    for start in range(group.rank * size, count, group.size * size):
        span = slice(start, min(start + size, count))
        images = crops(span, 0, "held-back crops")
        if blend:
            shares = context.precision.place(context.rng.at("held-back blend").uniform(span)) / 2
            images = images.lerp(crops(span, 1, "blended crops"), shares.view(-1, 1, 1, 1))
        yield images, None


def estimate_fidelity(
    model: nn.Module,
    reference: ImageModel,
    pixels: Tensor,
    context: Context,
    *,
    flip: bool,
    batch_size: int,
) -> float:
    """The fidelity on real images, from held-back ``pixels``. Every rank must call this.

    A classifier that is sure of nearly every crop hides the damage. Blended crops then count for
    the share that brings the close calls up to the fewest that real images would give.
    """

    def measured(blend: bool) -> Agreement:
        crops = held_back_crops(
            pixels, reference, context, flip=flip, batch_size=batch_size, blend=blend
        )
        return measure_agreement(model, reference, crops, context)

    plain = measured(blend=False)
    if not reference.kind.is_classifier:
        return plain.fidelity
    missing = _CLOSE_CALLS_PER_DECADE * math.log10(len(reference.classes)) - plain.close_calls
    if missing <= 0:
        return plain.fidelity
    blended = measured(blend=True)
    share = missing / max(blended.close_calls - plain.close_calls, missing)
    return plain.fidelity + share * (blended.fidelity - plain.fidelity)
