"""The terms of the synthesis loss that look at the model's answer, image by image.

To add a term, write its function and name it in ``conf/recipes.yaml``: see docs/architecture.md.
"""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.derivatives.jvp import jvp
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.kind import OutputKind
from deepinv.modules.channels import upcast
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output, tensors_of


class Batch(NamedTuple):
    """Some images as the model saw them, their target classes, and its logits.

    ``indices`` holds their numbers in the job, and ``draws`` the step's random numbers.
    ``output`` is the model's whole answer. ``features`` has the output of each layer that a term
    names in its attribute ``layers``.
    """

    images: Tensor
    labels: Tensor
    logits: Tensor
    draws: RngKey
    indices: slice
    output: Output = None
    features: Mapping[str, Output] = MappingProxyType({})


Term = Callable[[Batch], Tensor]


def summed(term: Term, batch: Batch) -> Tensor:
    """A term gives one value for each image, or their mean."""
    values = term(batch)
    count = len(batch.labels)
    if not isinstance(values, Tensor) or values.shape not in ((), (count,)):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"a term must return one value per image, or their mean, not {got}")
    return upcast(values).sum() if values.ndim else upcast(values) * count


def class_targets(margin: float, kind: OutputKind) -> Term:
    """How far each image is from showing its target class by ``margin``."""
    return lambda batch: kind.target_loss(batch.output, batch.labels, margin)


def high_scores(scored: Mapping[int, Channels]) -> Term:
    """The class term of a model without classes: how far each image is from a high score.

    ``scored`` describes the output tensors that hold scores, by their position. With ``s[c]`` the
    highest score of channel ``c`` anywhere in the image, the loss is
    ``-log s[picked] - log s[0] / 2 - log max(s) / 2``. The image's number picks a channel, the
    same one at every step, and in detectors channel 0 often says whether there is any object.
    """
    score_channels = {
        index: channels.is_score.nonzero()[:, 0] for index, channels in scored.items()
    }

    def term(batch: Batch) -> Tensor:
        tensors, losses = tensors_of(batch.output), []
        for index, channels in scored.items():
            output = tensors[index].movedim(channels.axis, 1)
            if output.shape[1] != len(channels.is_score):  # that axis shrinks with the images
                continue
            scores = output.index_select(1, to_device(score_channels[index], output.device))
            logs = scores.reshape(*scores.shape[:2], -1).amax(2).clamp(min=1e-12).log()
            picks = to_device(RngKey(0).integers(batch.indices, logs.shape[1]), logs.device)
            picked = logs.gather(1, picks[:, None])[:, 0]
            losses.append(-(picked + logs[:, 0] / 2 + logs.amax(1) / 2))
        return torch.stack(losses).mean(0) if losses else batch.images.new_zeros(len(batch.images))

    return term


def output_disagreement(student: nn.Module, kind: OutputKind) -> Term:
    """The disagreement term of a model that is no classifier. It levels off at -1."""

    def term(batch: Batch) -> Tensor:
        with frozen(student):
            loss = kind.distillation_loss(student(batch.images), batch.output, 1.0)
        return -loss / (1 + loss)

    return term


def _answers(student: nn.Module, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
    """The student's log-probabilities, and the teacher's."""
    with frozen(student):
        logits = upcast(student(batch.images))
    return (logits / temperature).log_softmax(1), (batch.logits / temperature).log_softmax(1)


def _divergence(logs: Tensor, target_logs: Tensor) -> Tensor:
    return F.kl_div(logs, target_logs, log_target=True, reduction="none").sum(1)


def kl_disagreement(student: nn.Module, temperature: float = 1.0) -> Term:
    """Minus the teacher-student KL divergence, on images whose class the two still agree on.

    The mask (Fang et al. 2022) stops the push at the student's decision boundary. The divergence
    counts only up to the logarithm of the number of classes, which a student that knows nothing
    cannot exceed. Beyond that, its logits are off scale, and their gradient would drown all others.
    """

    def term(batch: Batch) -> Tensor:
        student_logs, teacher_logs = _answers(student, batch, temperature)
        agrees = student_logs.argmax(1) == teacher_logs.argmax(1)
        divergence = _divergence(student_logs, teacher_logs)
        return -divergence.clamp(max=math.log(teacher_logs.shape[1])) * agrees

    return term


def js_disagreement(student: nn.Module, temperature: float) -> Term:
    """One minus the Jensen-Shannon divergence of teacher and student (Yin et al. 2020)."""

    def term(batch: Batch) -> Tensor:
        student_logs, teacher_logs = _answers(student, batch, temperature)
        middle = torch.logaddexp(student_logs, teacher_logs) - math.log(2)
        return 1 - (_divergence(middle, student_logs) + _divergence(middle, teacher_logs)) / 2

    return term


def _log_probabilities(f: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return upcast(f(images)).log_softmax(1)


def jvp_norm(teacher: nn.Module) -> Term:
    """The squared jvp of the log-probabilities along a random unit direction.

    That of a ReLU network's logits is piecewise constant, and would give the images no gradient.
    """

    def term(batch: Batch) -> Tensor:
        images = batch.images
        noise = batch.draws.at("tangent").normal_on(images.device, batch.indices, images.shape[1:])
        direction = F.normalize(noise.to(images.dtype).flatten(1)).view_as(images)
        _, slope = jvp(teacher, images, direction, transform=_log_probabilities, sync=False)
        return torch.sum(upcast(slope).square(), dim=1)

    return term
