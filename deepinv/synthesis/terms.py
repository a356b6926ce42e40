"""The named terms of the synthesis loss. Each maps a ``Batch`` to this rank's share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.runtime.channels import widened
from deepinv.runtime.modules import frozen
from deepinv.statistics.recorder import FeatureStatistics


class Batch(NamedTuple):
    """One rank's shard after the teacher's pass. A local sum times ``share`` is a term."""

    images: Tensor
    labels: Tensor
    logits: Tensor
    statistics: FeatureStatistics
    share: float


Term = Callable[[Batch], Tensor]


def statistics(batch: Batch) -> Tensor:
    return batch.statistics.loss()


def class_targets(batch: Batch) -> Tensor:
    return F.cross_entropy(batch.logits, batch.labels, reduction="sum") * batch.share


def disagreement(student: nn.Module) -> Term:
    """Minus the teacher-student KL divergence, on images whose class the two still agree on.

    The mask (Fang et al. 2022) stops the push at the student's decision boundary.
    """

    def term(batch: Batch) -> Tensor:
        with frozen(student):
            logits = widened(student(batch.images))
        gaps = F.kl_div(
            logits.log_softmax(1), batch.logits.log_softmax(1), log_target=True, reduction="none"
        )
        agreed = logits.argmax(1) == batch.logits.argmax(1)
        return -(gaps.sum(1) * agreed).sum() * batch.share

    return term
