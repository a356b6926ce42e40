"""Choose the kind of a network's output, from its source and from what it answers."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.execution.context import Context
from deepinv.models.checks import has_learned
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs import evidence
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.evidence import Evidence
from deepinv.models.outputs.kind import OutputKind, kinds_for
from deepinv.models.outputs.multilabel import Multilabel
from deepinv.models.outputs.raw import Raw
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.regression import Regression
from deepinv.models.outputs.structure import named_tensors
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.options import ModelOptions

_FEW_IMAGES = 6
_MOST_IMAGES = 32
_PIXELS = 2**18  # in all images of shapes, so that a large model answers within a second
_SHAPES = 12  # in an image


class Probe(NamedTuple):
    """A network's ``output`` for two ``images``, with its graph if that matters, and for a few.

    ``on_shapes`` gives more varied images, and the output for them. Few kinds need those.
    """

    images: Tensor
    output: Any
    all_images: Tensor
    all_output: Any
    on_shapes: Callable[[], tuple[Tensor, Any]]


def block_images(size: tuple[int, int, int]) -> Tensor:
    """A few images of coarse and fine blocks. A model answers all white noise alike."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(_FEW_IMAGES, *size, generator=generator) / 10
    for cells, channels in ((2, 1), (5, size[0]), (16, 1)):
        blocks = torch.rand(len(images), channels, cells, cells, generator=generator)
        images += 0.3 * torch.nn.functional.interpolate(blocks, size[1:])
    return (1.5 * images - 0.25).clamp(0, 1)


def _shape_images(size: tuple[int, int, int]) -> Tensor:
    """Images of ever smaller ellipses, which differ enough to bring out several classes."""
    channels, height, width = size
    count = min(max(_PIXELS // (height * width), _FEW_IMAGES), _MOST_IMAGES)
    generator = torch.Generator().manual_seed(1)
    ys, xs = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    images = torch.rand(count, channels, 1, 1, generator=generator)
    for index in range(_SHAPES):
        y, x, length, breadth, turn, grey = torch.rand(6, count, 1, 1, 1, generator=generator)
        colour = torch.rand(count, channels, 1, 1, generator=generator).lerp(grey, 0.5)
        down, across = ys - 1.6 * (y - 0.5), xs - 1.6 * (x - 0.5)
        cos, sin = (math.pi * turn).cos(), (math.pi * turn).sin()
        along = (cos * down + sin * across) / (0.2 + length)
        aside = (cos * across - sin * down) / (0.2 + breadth)
        images = torch.where(along.hypot(aside) < 0.9 * 0.85**index, colour, images)
    return images


@torch.no_grad()
def probe_outputs(model: ImageModel, context: Context) -> Probe:
    @cache
    def on_shapes() -> tuple[Tensor, Any]:
        shapes = context.precision.place(_shape_images(model.input_size))
        return shapes, model.run(shapes)

    all_images = context.precision.place(block_images(model.input_size))
    images = all_images[:2].clone()
    output = model.run(images)
    floats = [x for x in named_tensors(output).values() if x.is_floating_point()]
    if any(((x >= 0) & (x <= 1)).all() for x in floats):  # they may come from a sigmoid
        with torch.enable_grad():
            output = model.run(images.requires_grad_())
    return Probe(images, output, all_images, model.run(all_images), on_shapes)


def read_as(kind: type[OutputKind], probe: Probe) -> Outputs:
    """Raises a ``UserError`` if the output does not fit that ``kind``."""
    images, output = probe.all_images, probe.all_output
    if kind is Regression:  # its loss needs to know how much each value varies
        images, output = probe.on_shapes()
    outputs = Outputs.of(kind, probe.output, output, images)
    outputs.read(probe.output)
    return outputs


def _by_form(hint: str, probe: Probe) -> Outputs:
    """By the source's ``hint``, or else by the first kind that recognises and fits the output."""
    hinted = [] if hint == "auto" else kinds_for(hint)
    for kind in [*hinted, *kinds_for("auto")]:
        if kind.name == hint or kind.recognises(probe.output, probe.images):
            with suppress(UserError):
                return read_as(kind, probe)
    return read_as(Raw, probe)  # which says why no kind fits


def _evidence(model: ImageModel, probe: Probe, outputs: Outputs, name_count: int) -> Evidence:
    """Whether what ``outputs`` reads as logits really are logits."""
    head, logits = outputs.heads[outputs.main], outputs.read(probe.all_output)
    if head.ends_in in ("softmax", "log_softmax"):
        return Evidence("logits", "it ends in a softmax")
    if name_count == outputs.kind.scores(logits).shape[1]:
        return Evidence("logits", "its classes have names")
    if head.name == "logits" and logits.shape[1] > 1:  # Hugging Face's regressors have one
        return Evidence("logits", "its output is called logits")
    values = torch.cat((logits, outputs.read(probe.on_shapes()[1])))
    if head.ends_in == "sigmoid":
        return evidence.of_sigmoid_inputs(values)
    has_hidden_weights = model.no_gradient is not None  # a file, which nobody ships untrained
    is_trained = has_hidden_weights or has_learned(model.network)
    return evidence.of_bare_outputs(values, is_trained=is_trained)


def guess_outputs(
    model: ImageModel, probe: Probe, info: NetworkInfo, options: ModelOptions, context: Context
) -> Outputs:
    """By the output's form. A row of numbers is read as logits alone only on evidence."""
    outputs = _by_form(info.output, probe)
    kind = outputs.kind
    if kind.name == info.output or type(kind) not in (Classification, Multilabel):
        return outputs
    found = _evidence(model, probe, outputs, len(options.classes or info.classes or ()))
    if found.reading == "values":
        outputs = read_as(Regression, probe)
    elif found.reading == "unclear":
        kind.also = read_as(Regression, probe).kind
    outputs.kind.reason = found.reason
    return outputs
