"""Choose the kind of a network's output, from its source and from what it answers."""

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
from deepinv.models.outputs.evidence import Finding
from deepinv.models.outputs.kind import OutputKind, kinds_for
from deepinv.models.outputs.multilabel import Multilabel
from deepinv.models.outputs.raw import Raw
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.regression import Regression
from deepinv.models.outputs.structure import named_tensors
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.models.trial_images import block_images, shape_images
from deepinv.options import ModelOptions

_MASK = 9e3  # masks are -inf, or at least -1e4, to which the logit may be added
_MASK_MARGIN = 100  # times the best logit. Random weights may give logits of any size


class Answers(NamedTuple):
    """A network's ``output`` for two ``images``, with its graph if that matters, and for a few.

    ``on_shapes`` gives more varied images, and the output for them. Few kinds need those.
    """

    images: Tensor
    output: Any
    all_images: Tensor
    all_output: Any
    on_shapes: Callable[[], tuple[Tensor, Any]]


@torch.no_grad()
def answers_of(model: ImageModel, context: Context) -> Answers:
    @cache
    def on_shapes() -> tuple[Tensor, Any]:
        shapes = context.precision.place(shape_images(model.input_size))
        return shapes, model.run(shapes)

    all_images = context.precision.place(block_images(model.input_size))
    images = all_images[:2].clone()
    output = model.run(images)
    floats = [x for x in named_tensors(output).values() if x.is_floating_point()]
    if any(((x >= 0) & (x <= 1)).all() for x in floats):  # they may come from a sigmoid
        with torch.enable_grad():
            output = model.run(images.requires_grad_())
    return Answers(images, output, all_images, model.run(all_images), on_shapes)


def read_as(kind: type[OutputKind], answers: Answers) -> Outputs:
    """Raises a ``UserError`` if the output does not fit that ``kind``."""
    images, output = answers.all_images, answers.all_output
    if kind is Regression:  # its loss needs to know how much each value varies
        images, output = answers.on_shapes()
    outputs = Outputs.of(kind, answers.output, output, images)
    outputs.read(answers.output)
    return outputs


def masked_classes(model: ImageModel, answers: Answers) -> list[int]:
    """The classes that ``model`` rules out whatever the image, with a logit such as -inf."""
    scores = model.kind.scores(model.outputs.read(answers.all_output))
    limit = max(_MASK, _MASK_MARGIN * float(scores.amax(1).abs().max()))
    return (scores.amax(0) < -limit).nonzero().flatten().tolist()


def _by_form(hint: str, answers: Answers) -> Outputs:
    """By the source's ``hint``, or else by the first kind that recognises and fits the output."""
    hinted = [] if hint == "auto" else kinds_for(hint)
    for kind in [*hinted, *kinds_for("auto")]:
        if kind.name == hint or kind.recognises(answers.output, answers.images):
            with suppress(UserError):
                return read_as(kind, answers)
    return read_as(Raw, answers)  # which says why no kind fits


def _evidence(model: ImageModel, answers: Answers, outputs: Outputs, name_count: int) -> Finding:
    """Whether what ``outputs`` reads as logits really are logits."""
    head, logits = outputs.heads[outputs.main], outputs.read(answers.all_output)
    if head.ends_in in ("softmax", "log_softmax"):
        return Finding("logits", "it ends in a softmax")
    if name_count == outputs.kind.scores(logits).shape[1]:
        return Finding("logits", "its classes have names")
    if head.name == "logits" and logits.shape[1] > 1:  # Hugging Face's regressors have one
        return Finding("logits", "its output is called logits")
    values = torch.cat((logits, outputs.read(answers.on_shapes()[1])))
    if head.ends_in == "sigmoid":
        return evidence.of_sigmoid_inputs(values)
    has_hidden_weights = model.no_gradient is not None  # a file, which nobody ships untrained
    is_trained = has_hidden_weights or has_learned(model.network)
    return evidence.of_bare_outputs(values, is_trained=is_trained)


def guess_outputs(
    model: ImageModel, answers: Answers, info: NetworkInfo, options: ModelOptions, context: Context
) -> Outputs:
    """By the output's form. A row of numbers is read as logits alone only on evidence."""
    outputs = _by_form(info.output, answers)
    kind = outputs.kind
    if kind.name == info.output or type(kind) not in (Classification, Multilabel):
        return outputs
    found = _evidence(model, answers, outputs, len(options.classes or info.classes or ()))
    if found.reading == "values":
        outputs = read_as(Regression, answers)
    elif found.reading == "unclear":
        kind.also = read_as(Regression, answers).kind
    outputs.kind.reason = found.reason
    return outputs
