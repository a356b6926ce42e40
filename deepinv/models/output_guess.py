"""Choose the kind of a network's output, from its source and from what it answers."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.execution.context import Context
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.kind import OutputKind, kinds_for
from deepinv.models.outputs.raw import Raw
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.structure import named_tensors
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.options import ModelOptions


class Probe(NamedTuple):
    """A network's ``output`` for two ``images``, with its graph if that matters, and for a few."""

    images: Tensor
    output: Any
    all_images: Tensor
    all_output: Any


def _probe_images(size: tuple[int, int, int]) -> Tensor:
    """A few images of coarse and fine blocks. A model answers all white noise alike."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(6, *size, generator=generator) / 10
    for cells, channels in ((2, 1), (5, size[0]), (16, 1)):
        blocks = torch.rand(len(images), channels, cells, cells, generator=generator)
        images += 0.3 * torch.nn.functional.interpolate(blocks, size[1:])
    return (1.5 * images - 0.25).clamp(0, 1)


@torch.no_grad()
def probe_outputs(model: ImageModel, context: Context) -> Probe:
    all_images = context.precision.place(_probe_images(model.input_size))
    images = all_images[:2].clone()
    output = model.run(images)
    floats = [x for x in named_tensors(output).values() if x.is_floating_point()]
    if any(((x >= 0) & (x <= 1)).all() for x in floats):  # they may come from a sigmoid
        with torch.enable_grad():
            output = model.run(images.requires_grad_())
    return Probe(images, output, all_images, model.run(all_images))


def read_as(kind: type[OutputKind], probe: Probe) -> Outputs:
    """Raises a ``UserError`` if the output does not fit that ``kind``."""
    outputs = Outputs.of(kind, probe.output, probe.all_output, probe.all_images)
    outputs.read(probe.output)
    return outputs


def guess_outputs(
    model: ImageModel, probe: Probe, info: NetworkInfo, options: ModelOptions, context: Context
) -> Outputs:
    """By the source's hint, or else by the first kind that recognises and fits the output."""
    hint = info.output
    hinted = [] if hint == "auto" else kinds_for(hint)
    for kind in [*hinted, *kinds_for("auto")]:
        if kind.name == hint or kind.recognises(probe.output, probe.images):
            with suppress(UserError):
                return read_as(kind, probe)
    return read_as(Raw, probe)  # which says why no kind fits
