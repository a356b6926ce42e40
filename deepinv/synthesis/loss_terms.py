"""The terms of the synthesis loss that look at the model's answer, image by image.

To add a term, write its function here, list it in ``loss_builder.py``, and give it options in
``LossOptions`` and a weight in ``conf/synthesis/``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.core.channels import upcast
from deepinv.core.modules import frozen
from deepinv.core.precision import to_device
from deepinv.core.rng import RngKey
from deepinv.derivatives.forward import jvp


class Batch(NamedTuple):
    """Some images as the model saw them, their target classes, and its logits.

    ``indices`` is their place in the whole batch, and ``draws`` the step's random numbers.
    """

    images: Tensor
    labels: Tensor
    logits: Tensor
    draws: RngKey
    indices: slice


Term = Callable[[Batch], Tensor]


def summed(term: Term, batch: Batch) -> Tensor:
    """A term gives one value for each image, or their mean."""
    values, count = term(batch), len(batch.labels)
    if not isinstance(values, Tensor) or values.shape not in ((), (count,)):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"a term must return one value per image, or their mean, not {got}")
    return upcast(values).sum() if values.ndim else upcast(values) * count


def class_targets(margin: float) -> Term:
    """Softplus of ``margin`` minus the log-odds of the target class. At 0 it is cross-entropy.

    Cross-entropy stops pulling once the model is sure, long before a second model would be.
    """

    def term(batch: Batch) -> Tensor:
        handicap = torch.zeros_like(batch.logits).scatter_(1, batch.labels[:, None], margin)
        return F.cross_entropy(batch.logits - handicap, batch.labels, reduction="none")

    return term


def _answers(student: nn.Module, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
    """The student's log-probabilities, and the teacher's."""
    with frozen(student):
        logits = upcast(student(batch.images))
    return (logits / temperature).log_softmax(1), (batch.logits / temperature).log_softmax(1)


def _divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    return F.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)


def disagreement(student: nn.Module, temperature: float = 1.0) -> Term:
    """Minus the teacher-student KL divergence, on images whose class the two still agree on.

    The mask (Fang et al. 2022) stops the push at the student's decision boundary.
    """

    def term(batch: Batch) -> Tensor:
        ours, theirs = _answers(student, batch, temperature)
        return -_divergence(ours, theirs) * (ours.argmax(1) == theirs.argmax(1))

    return term


def competition(student: nn.Module, temperature: float) -> Term:
    """One minus the Jensen-Shannon divergence of teacher and student (Yin et al. 2020)."""

    def term(batch: Batch) -> Tensor:
        ours, theirs = _answers(student, batch, temperature)
        middle = torch.logaddexp(ours, theirs) - math.log(2)
        return 1 - (_divergence(middle, ours) + _divergence(middle, theirs)) / 2

    return term


def _log_probabilities(f: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return upcast(f(images)).log_softmax(1)


def sensitivity(teacher: nn.Module) -> Term:
    """The squared jvp of the log-probabilities along a random unit direction.

    That of a ReLU network's logits is piecewise constant, and would give the images no gradient.
    """

    def term(batch: Batch) -> Tensor:
        noise = batch.draws.at("tangent").normal(batch.indices, batch.images.shape[1:])
        noise = to_device(noise, batch.images.device, batch.images.dtype)
        direction = F.normalize(noise.flatten(1)).view_as(batch.images)
        slope = jvp(teacher, batch.images, direction, transform=_log_probabilities, sync=False)[1]
        return torch.sum(upcast(slope).square(), dim=1)

    return term
