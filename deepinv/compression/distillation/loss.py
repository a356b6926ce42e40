"""The student's loss: the teacher's soft labels and features, and a Jacobian regularizer.

A *slope* is a derivative along a random direction in the images, the *tangent*. One
Jacobian-vector product (jvp) gives all of a step's slopes.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from deepinv.compression.distillation.hints import HintLoss
from deepinv.derivatives.jvp import jvp, jvp_penalty
from deepinv.distributed.group import Group
from deepinv.models.outputs.reading import AllOutputs, Outputs
from deepinv.modules.channels import upcast
from deepinv.modules.outputs import Output, all_values

# The weight of the penalty on the feature maps is this times the jvp's weight and the hints'. With
# the default jvp weight, that is what noise of 9% of a grey image's spread would add to the hints'
# loss. It is divided by the number of colours, since that much noise in each costs accuracy.
_PENALTY_ON_MAPS = 8


class _StudentPass(NamedTuple):
    """The student's outputs. A step with a jvp adds their penalty, and the hinted maps' slopes."""

    outputs: AllOutputs
    penalty: Tensor | None = None
    map_slopes: Sequence[Tensor] = ()


@dataclass(frozen=True)
class DistillationLoss:
    """Distillation (Hinton et al. 2015), with the jvp penalty on every ``jvp_every``-th step.

    Teacher and student return all their outputs. ``outputs`` are the student's.

    With ``jvp_kind="norm"``, the penalty is what a little noise in the images would add to the
    other terms. So it covers the hinted feature maps too: on the output alone, it would only shrink
    the last layer.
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
    output_scale: float = 1.0  # gives the main output the weight of ten logits in the penalty

    def uses_jvp(self, step: int) -> bool:
        return self.jvp_kind != "none" and self.jvp_weight > 0 and step % self.jvp_every == 0

    def __call__(
        self,
        student: nn.Module,
        images: Tensor,
        tangent: Tensor | None,
        image_weight: float,
        step: int = 0,
    ) -> tuple[Tensor, dict[str, Tensor], tuple[Output, Output]]:
        """This rank's loss, its weighted terms, and the student's and the teacher's main output.

        A step without the jvp penalty has no ``tangent``. ``image_weight`` turns a sum over this
        rank's images into its share of the mean over the whole batch.
        """
        with self.features.record() if self.features else nullcontext():
            if tangent is None:
                student_pass = _StudentPass(student(images))
            elif self.jvp_kind == "match":
                student_pass = self._pass_with_match_penalty(student, images, tangent)
            else:
                student_pass = self._pass_with_norm_penalty(student, images, tangent, image_weight)
            with torch.no_grad():
                targets = self.teacher(images)

        terms = {}
        if student_pass.penalty is not None:
            terms["jvp"] = self.jvp_weight * self.output_scale * student_pass.penalty
        if self.features:
            hint_weight = self.feature_weight * image_weight
            errors, slope_errors = self.features.errors(student_pass.map_slopes, step)
            terms["features"] = hint_weight * errors.sum()
            if student_pass.map_slopes:
                map_weight = self.jvp_weight * _PENALTY_ON_MAPS / images.shape[1]
                terms["jvp"] = terms["jvp"] + map_weight * (hint_weight * slope_errors.sum())
        divergences = self.outputs.loss(student_pass.outputs, targets, self.temperature)
        terms["distillation"] = divergences.sum() * image_weight

        # The penalty also counts for the steps that go without it.
        penalty = self.jvp_every * terms.get("jvp", 0)
        loss = terms["distillation"] + terms.get("features", 0) + penalty
        detached_terms = {name: term.detach() for name, term in terms.items()}
        return loss, detached_terms, (student_pass.outputs[0], targets[0])

    def _pass_with_match_penalty(
        self, student: nn.Module, images: Tensor, tangent: Tensor
    ) -> _StudentPass:
        """The penalty is the squared difference between the student's and the teacher's slopes."""
        outputs, penalty = jvp_penalty(
            student,
            images,
            tangent,
            teacher=self.teacher,
            transform=self._with_main_slope_only,
            return_output=True,
            **self.group.options,
        )
        return _StudentPass(outputs, penalty)

    def _pass_with_norm_penalty(
        self, student: nn.Module, images: Tensor, tangent: Tensor, image_weight: float
    ) -> _StudentPass:
        """The penalty is the squared slope of the student's main output."""
        values, slopes = jvp(
            student, images, tangent, transform=self._with_maps, **self.group.options
        )
        outputs, _ = values
        output_slopes, map_slopes = slopes
        main_slope, _ = output_slopes
        penalty = upcast(all_values(main_slope)).square().sum() * image_weight
        return _StudentPass(outputs, penalty, map_slopes)

    def _with_main_slope_only(
        self, model: Callable[[Tensor], AllOutputs], images: Tensor
    ) -> AllOutputs:
        """Run ``model``, and drop the slopes of all outputs but the main one.

        The penalty's weight suits only that output.
        """
        main, others = model(images)
        return main, {name: unpack_dual(others[name]).primal for name in self.outputs.others}

    def _with_maps(
        self, model: Callable[[Tensor], AllOutputs], images: Tensor
    ) -> tuple[AllOutputs, list[Tensor]]:
        """Run ``model``, and return the hinted maps too, so that the jvp gives their slopes."""
        outputs = model(images)
        maps = self.features.student_maps() if self.features else []
        return outputs, maps
