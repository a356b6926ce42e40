"""Sets of drawn and refined images, such as those that are held back for the verdict."""

import math
from functools import partial

import torch

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import even_batches
from deepinv.errors import oom_hint, setting
from deepinv.events.job import Progress, silently
from deepinv.execution.context import Context
from deepinv.images.drawing import drawn_images
from deepinv.images.folders import to_uint8
from deepinv.images.idx import LabelledImages
from deepinv.images.views import jitter
from deepinv.models.image_model import ImageModel
from deepinv.statistics.targets import Targets
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.refinement import STEPS, refined
from deepinv.synthesis.teacher import AnySize, accept_sizes, fastest_copy, free_position_embeddings

_BATCH, _PIXELS = 16, 2**20
_SMALLEST = 96  # the side below which a coarse view no longer has the statistics of the image


def drawn_set(
    model: ImageModel,
    count: int,
    context: Context,
    stream: str,
    *,
    steps: int = STEPS,
    targets: Targets | None = None,
    micro_batch: int | None = None,
    progress: Progress = silently,
) -> LabelledImages:
    """``count`` images from the random ``stream`` of that name. Every rank must call this.

    They take little time, so a resumed job makes them again.
    """
    size, group, rng = model.input_size, context.group, context.rng.at(stream)
    batch = max(1, min(micro_batch or _BATCH, _BATCH, _PIXELS // math.prod(size[1:])))
    spans, made = list(even_batches(count, batch))[group.rank :: group.size], []
    with context.world.sync_errors(), oom_hint(setting("micro_batch")):
        model = fastest_copy(model, size, context.precision)
        prepare_convolutions(model, context.precision)
        free_position_embeddings(model)
        resizer, half = AnySize(model, size[1:]), tuple(side // 2 for side in size[1:])
        accept_sizes(resizer, size[0], [half] * (min(half) >= _SMALLEST), context.precision)
        refine = partial(refined, steps=steps, targets=targets, coarse=resizer.accepted.get(half))
        for span in progress(f"drawing {count} images ({stream})", spans):
            shard = slice(span.start, span.stop)
            images = context.precision.place(drawn_images(size, rng, shard))
            images = refine(model, images, rng, shard)
            # In the very place where it was refined, an image would favour the original.
            images = jitter(images, rng.at("moved"), shard, shift=0.1, flip=False)
            made.append((span.start, to_uint8(images).cpu()))
    parts = dict(one for own in all_gather_objects(made, context.world.host_group) for one in own)
    return LabelledImages(torch.cat([parts[k] for k in sorted(parts)]), torch.full([count], -1))
