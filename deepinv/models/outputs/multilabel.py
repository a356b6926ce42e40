"""Models that answer yes or no, for each of their labels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.head import binary_divergence, last_activation, two_sided
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import is_alone, main_tensor
from deepinv.modules.channels import upcast


class Multilabel(OutputKind):
    """An independent logit for each label. Fidelity is the overlap of the labels that are given.

    With a single logit it is the share of equal decisions.
    """

    name = "multilabel"
    passing_fidelity = 85.0
    precedence = 3
    has_classes = True
    takes_logits = True
    measure = "the overlap of the labels that are given, in percent"
    onnx_name = "logits"
    fewest_images = 30
    harshness = 2.0

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """A single value, or a classifier's shape after a sigmoid."""
        if (x := main_tensor(output)) is None or not x.is_floating_point():
            return False
        is_single = is_alone(output) and x.numel() == len(images)
        if last_activation(x) == "sigmoid":
            return is_single or Classification.recognises(output, images)
        return is_single

    def adapt(self, output: Tensor, images: Tensor) -> None:
        """A single logit is judged as two classes are."""
        if output.numel() == len(images):
            self.has_choices = True
            like = Classification()
            like.adapt(output, images)
            self.passing_fidelity = like.passing_fidelity
            self.fewest_images = like.fewest_images

    def shaped(self, output: Tensor) -> Tensor:
        return output[:, None] if output.ndim < 2 else output.flatten(1)

    def scores(self, output: Tensor) -> Tensor:
        return two_sided(upcast(output))

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        both = torch.cat((-output, output), 1) if output.shape[1] == 1 else output
        return F.softplus(margin - both.gather(1, labels[:, None])[:, 0])

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return binary_divergence(student, teacher, temperature)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        if output.shape[1] == 1:
            return Classification().agreement(output, reference)
        given, expected = output > 0, reference > 0
        return torch.stack(((given & expected).sum(1), (given | expected).sum(1)), 1)

    def choices(self, output: Tensor) -> Tensor:
        return two_sided(output)[:, None]

    def shown(self, output: Tensor) -> Shown:
        given = (output > 0).long()
        return Shown(labels=(given if len(given) == 1 else given.nonzero()[:, 0]).tolist())
