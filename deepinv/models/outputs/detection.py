"""Detectors that return boxes and scores in one tensor, as the YOLO family does."""

from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError, setting
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import main_tensor
from deepinv.modules.channels import upcast

_CONFIDENT, _SAME_OBJECT, _MOST_BOXES = 0.25, 0.5, 300


def _value_axis(x: Tensor | None) -> int | None:
    """The axis that holds four coordinates and then scores from 0 to 1, if there is one."""
    for axis in sorted((1, 2), key=x.size) if x is not None and x.ndim == 3 else ():
        scores = x.movedim(axis, 0)[4:]  # type: ignore[union-attr]
        if len(scores) and scores.min() >= 0 and scores.max() <= 1:
            return axis
    return None


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of each pair of boxes, which begin with their corners."""
    a, b = first[:, None, :4], second[:, :4]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(2)
    areas = sum((one[..., 2:] - one[..., :2]).prod(-1) for one in (a, b))
    return shared / (areas - shared).clamp(min=1e-12) * (first[:, None, 5] == second[:, 5])


class Detection(OutputKind):
    """Rows or columns of centre, width, height, perhaps objectness, and a score for each class.

    Fidelity is the share of either model's confident boxes that the other finds too: in the same
    class, with an overlap of half, and at least half as confidently.
    """

    name, passing_fidelity, precedence, is_spatial = "detection", 90.0, 4, True
    measure, onnx_name = "the percentage of boxes that both models find", "detections"
    harshness, axis, has_objectness = 2.0, 1, False

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """Scores, beside centres in pixels that are spread over the image."""
        if (axis := _value_axis(x := main_tensor(output))) is None:
            return False
        centres, side = x.movedim(axis, 0)[:2], max(images.shape[2:])  # type: ignore[union-attr]
        return bool(centres.min() < side / 3 and side / 2 < centres.max() < 2 * side)

    def adapt(self, output: Tensor, images: Tensor) -> None:
        if (axis := _value_axis(output)) is None:
            raise UserError(
                f"its output of shape {tuple(output.shape)} does not hold four coordinates and "
                f"then scores from 0 to 1. For other detectors, set {setting('output')}=raw"
            )
        # Where an objectness marks the background, the class scores need not be low there.
        self.axis, classes = axis, output[..., 5:]
        self.has_objectness = bool(axis == 2 and classes.numel() and classes.amax(2).mean() > 0.05)

    def boxes(self, output: Tensor, least: float) -> Tensor:
        """One image's rows of corners, score and class, after non-maximum suppression."""
        rows = upcast(output).cpu().movedim(self.axis - 1, 1)
        scores = rows[:, 5:] * rows[:, 4:5] if self.has_objectness else rows[:, 4:]
        corners = rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2
        boxes = torch.cat((*corners, *scores.max(1, keepdim=True)), 1)
        boxes = boxes[boxes[:, 4] >= least]
        boxes = boxes[boxes[:, 4].argsort(descending=True, stable=True)[:_MOST_BOXES]]
        return boxes[~(_overlaps(boxes, boxes).triu(1) > _SAME_OBJECT).any(0)]

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        counts = torch.zeros(len(output), 2, dtype=torch.long)
        for row, pair in zip(counts, zip(output, reference, strict=True), strict=True):
            both = [self.boxes(one, _CONFIDENT / 2) for one in pair]
            for own, other in (both, both[::-1]):
                own = own[own[:, 4] >= _CONFIDENT]
                fits = (_overlaps(own, other) >= _SAME_OBJECT) & (2 * other[:, 4] >= own[:, 4:5])
                row += torch.tensor([fits.any(1).sum(), len(own)])
        return counts

    def shown(self, output: Tensor) -> Shown:
        return Shown(boxes=self.boxes(output, _CONFIDENT))
