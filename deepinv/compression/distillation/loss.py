"""The student's loss: the teacher's soft labels and features, and a Jacobian regularizer."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from deepinv.compression.distillation.hints import HintLoss
from deepinv.derivatives.jvp import jvp_penalty
from deepinv.distributed.group import Group
from deepinv.models.outputs.kinds import OutputKind
from deepinv.modules.outputs import Output


@dataclass(frozen=True)
class DistillationLoss:
    """Distillation (Hinton et al. 2015), with the jvp penalty on every ``jvp_every``-th step."""

    teacher: nn.Module
    kind: OutputKind
    group: Group
    temperature: float
    jvp_kind: Literal["norm", "match", "none"]
    jvp_weight: float
    jvp_every: int
    features: HintLoss | None = None
    feature_weight: float = 0.0

    def uses_jvp(self, step: int) -> bool:
        return self.jvp_kind != "none" and self.jvp_weight > 0 and step % self.jvp_every == 0

    def __call__(
        self, student: nn.Module, images: Tensor, tangent: Tensor | None, share: float
    ) -> tuple[Tensor, dict[str, Tensor], tuple[Output, Output]]:
        """This rank's loss, its weighted terms as they count per step, and both outputs."""
        terms = {}
        errors: list[Tensor] = []
        with self.features.record(errors) if self.features else nullcontext():
            if tangent is None:
                outputs = student(images)
            else:
                guide = self.teacher if self.jvp_kind == "match" else None
                outputs, penalty = jvp_penalty(
                    student,
                    images,
                    tangent,
                    teacher=guide,
                    return_output=True,
                    **self.group.options,
                )
                terms["jvp"] = self.jvp_weight * penalty
            with torch.no_grad():
                targets = self.teacher(images)
        if errors:
            terms["features"] = self.feature_weight * torch.stack(errors).sum() * share
        terms["distillation"] = (
            self.kind.distillation_loss(outputs, targets, self.temperature).sum() * share
        )
        loss = (
            terms["distillation"] + terms.get("features", 0) + self.jvp_every * terms.get("jvp", 0)
        )
        return loss, {name: term.detach() for name, term in terms.items()}, (outputs, targets)
