"""The student's loss: the teacher's soft labels and features, and a Jacobian regularizer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from deepinv.compression.distillation.hints import HintLoss
from deepinv.derivatives.jvp import jvp_penalty
from deepinv.distributed.group import Group
from deepinv.models.outputs.reading import AllOutputs, Outputs
from deepinv.modules.outputs import Output


@dataclass(frozen=True)
class DistillationLoss:
    """Distillation (Hinton et al. 2015), with the jvp penalty on every ``jvp_every``-th step.

    Teacher and student return all their outputs. ``outputs`` are the student's.
    """

    teacher: nn.Module
    outputs: Outputs
    group: Group
    temperature: float
    jvp_kind: Literal["norm", "match", "none"]
    jvp_weight: float
    jvp_every: int
    features: HintLoss | None = None
    feature_weight: float = 0.0

    def uses_jvp(self, step: int) -> bool:
        return self.jvp_kind != "none" and self.jvp_weight > 0 and step % self.jvp_every == 0

    def _main_slope(self, model: Callable[[Tensor], AllOutputs], images: Tensor) -> AllOutputs:
        """The penalty's weight suits the main output, so the others lose their tangents."""
        main, others = model(images)
        return main, {name: unpack_dual(others[name]).primal for name in self.outputs.others}

    def __call__(
        self, student: nn.Module, images: Tensor, tangent: Tensor | None, share: float
    ) -> tuple[Tensor, dict[str, Tensor], tuple[Output, Output]]:
        """This rank's loss, its weighted terms as they count per step, and both main outputs."""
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
                    transform=self._main_slope,
                    return_output=True,
                    **self.group.options,
                )
                terms["jvp"] = self.jvp_weight * penalty
            with torch.no_grad():
                targets = self.teacher(images)
        if errors:
            terms["features"] = self.feature_weight * torch.stack(errors).sum() * share
        terms["distillation"] = self.outputs.loss(outputs, targets, self.temperature).sum() * share
        loss = (
            terms["distillation"] + terms.get("features", 0) + self.jvp_every * terms.get("jvp", 0)
        )
        return loss, {name: term.detach() for name, term in terms.items()}, (outputs[0], targets[0])
