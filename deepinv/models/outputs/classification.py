"""Classifiers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.errors import UserError
from deepinv.models.outputs.head import divergence, two_sided
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import is_alone, main_tensor, rows


class Classification(OutputKind):
    """One logit for each class. Fidelity is top-1 agreement."""

    name = "classification"
    passing_fidelity = 92.0
    precedence = 2
    has_classes = True
    takes_logits = True
    is_classifier = True
    measure = "the percentage of images that get the same class"
    onnx_name = "logits"
    fewest_images = 30
    has_choices = True

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """Whatever has the shape of logits."""
        if (x := main_tensor(output)) is None:
            return False
        return (x.ndim == 2 or (is_alone(output) and x.shape[2:] == (1, 1))) and x.shape[1] > 1

    def adapt(self, output: Tensor, images: Tensor) -> None:
        """With more classes, more answers flip, and more flips are from one error to another.

        Between two classes, every flip may be a loss.
        """
        classes = max(2, output.shape[1:].numel())
        decades = max(1.0, math.log10(classes))
        self.passing_fidelity = round(max(93.5 - 1.5 * decades, 98 - 1.5 * classes), 1)
        self.fewest_images = 50 if self.passing_fidelity > 92 else 30

    def shaped(self, output: Tensor) -> Tensor:
        output = output.flatten(1) if output.shape[2:] == (1, 1) else output
        if output.ndim != 2 or output.shape[1] < 2:
            raise UserError(f"its output has shape {tuple(output.shape)}, not (images, 2+ classes)")
        return output

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        """Softplus of ``margin`` minus the log-odds of the class. At 0 it is cross-entropy.

        Cross-entropy stops pulling once the model is sure, long before a second model would be.
        """
        handicap = torch.zeros_like(output).scatter_(1, labels[:, None], margin)
        return F.cross_entropy(output - handicap, labels, reduction="none")

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return divergence(student, teacher, temperature)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        same = rows(two_sided(output).argmax(1) == two_sided(reference).argmax(1))
        return torch.stack((same.sum(1), torch.ones_like(same).sum(1)), 1).long()

    def choices(self, output: Tensor) -> Tensor:
        return output[:, None]

    def shown(self, output: Tensor) -> Shown:
        confidence = float(output.float().softmax(0).max())
        return Shown(labels=[int(output.argmax())], confidence=confidence)
