"""The student's loss: the teacher's soft labels and features, and a Jacobian regularizer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from deepinv.compression.distillation.hints import HintLoss
from deepinv.derivatives.jvp import jvp, jvp_penalty
from deepinv.distributed.group import Group
from deepinv.models.outputs.reading import AllOutputs, Outputs
from deepinv.modules.channels import upcast
from deepinv.modules.outputs import Output, all_values

# The penalty's weight on the feature maps is this times the hints' own, for grey images. At the
# default, that is what noise of 9% of their spread would add to the hints' loss. In colour, the
# channels share that noise: with as much in each, a CIFAR student lost over three points.
_ON_MAPS = 8


@dataclass(frozen=True)
class DistillationLoss:
    """Distillation (Hinton et al. 2015), with the jvp penalty on every ``jvp_every``-th step.

    Teacher and student return all their outputs. ``outputs`` are the student's.

    The penalty ``norm`` is what a little noise in the images would add to the other terms. So it
    covers the hinted feature maps too: on the output alone, it would only shrink the last layer.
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
    output_scale: float = 1.0  # makes the main output count in the penalty as ten logits do

    def uses_jvp(self, step: int) -> bool:
        return self.jvp_kind != "none" and self.jvp_weight > 0 and step % self.jvp_every == 0

    def _main_slope(self, model: Callable[[Tensor], AllOutputs], images: Tensor) -> AllOutputs:
        """The penalty's weight suits the main output, so the others lose their tangents."""
        main, others = model(images)
        return main, {name: unpack_dual(others[name]).primal for name in self.outputs.others}

    def _with_maps(
        self, model: Callable[[Tensor], AllOutputs], images: Tensor
    ) -> tuple[AllOutputs, list[Tensor]]:
        return model(images), self.features.student_maps() if self.features else []

    def __call__(
        self, student: nn.Module, images: Tensor, tangent: Tensor | None, share: float
    ) -> tuple[Tensor, dict[str, Tensor], tuple[Output, Output]]:
        """This rank's loss, its weighted terms as they count per step, and both main outputs."""
        terms, maps, penalty = {}, list[Tensor](), None
        with self.features.record() if self.features else nullcontext():
            if tangent is None:
                outputs = student(images)
            elif self.jvp_kind == "match":
                outputs, penalty = jvp_penalty(
                    student,
                    images,
                    tangent,
                    teacher=self.teacher,
                    transform=self._main_slope,
                    return_output=True,
                    **self.group.options,
                )
            else:
                options = self.group.options
                both = jvp(student, images, tangent, transform=self._with_maps, **options)
                (outputs, _), ((slope, _), maps) = both
                penalty = upcast(all_values(slope)).square().sum() * share
            with torch.no_grad():
                targets = self.teacher(images)
        if penalty is not None:
            terms["jvp"] = self.jvp_weight * self.output_scale * penalty
        if self.features:
            weight = self.feature_weight * share
            error, added = (weight * one.sum() for one in self.features.errors(maps))
            terms["features"] = error
            if maps:
                terms["jvp"] = terms["jvp"] + self.jvp_weight * _ON_MAPS / images.shape[1] * added
        terms["distillation"] = self.outputs.loss(outputs, targets, self.temperature).sum() * share
        loss = (
            terms["distillation"] + terms.get("features", 0) + self.jvp_every * terms.get("jvp", 0)
        )
        return loss, {name: term.detach() for name, term in terms.items()}, (outputs[0], targets[0])
