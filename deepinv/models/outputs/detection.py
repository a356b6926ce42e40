"""Detectors that return boxes and scores in one tensor, as the YOLO family does."""

from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError, setting
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import main_tensor
from deepinv.modules.channels import upcast

_CONFIDENT = 0.25  # the score from which YOLO's own tools show a box
_SAME_OBJECT = 0.5  # the overlap at which AP50 counts a box as found
_MAX_BOXES = 300  # in an image, as in YOLO's own suppression


def _value_axis(x: Tensor | None) -> int | None:
    """The axis that holds four coordinates and then scores from 0 to 1, if there is one."""
    if x is None or x.ndim != 3:
        return None
    for axis in sorted((1, 2), key=x.size):
        scores = x.movedim(axis, 0)[4:]
        if len(scores) and scores.min() >= 0 and scores.max() <= 1:
            return axis
    return None


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of each pair of boxes, which begin with their corners."""
    a, b = first[:, None, :4], second[:, :4]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(2)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b))
    return shared / (areas - shared).clamp(min=1e-12) * (first[:, None, 5] == second[:, 5])


class Detection(OutputKind):
    """Rows or columns of centre, width, height, perhaps objectness, and a score for each class.

    Fidelity is the share of either model's confident boxes that the other finds too: in the same
    class, with an overlap of half, and at least half as confidently.
    """

    name = "detection"
    passing_fidelity = 90.0
    precedence = 4
    is_spatial = True
    measure = "the percentage of boxes that both models find"
    onnx_name = "detections"
    harshness = 2.0
    axis = 1
    has_objectness = False

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """Scores, beside centres in pixels that are spread over the image."""
        x = main_tensor(output)
        axis = _value_axis(x)
        if x is None or axis is None:
            return False
        centres, side = x.movedim(axis, 0)[:2], max(images.shape[2:])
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
        boxes = boxes[boxes[:, 4].argsort(descending=True, stable=True)[:_MAX_BOXES]]
        return boxes[~(_overlaps(boxes, boxes).triu(1) > _SAME_OBJECT).any(0)]

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        counts = torch.zeros(len(output), 2, dtype=torch.long)
        for row, pair in zip(counts, zip(output, reference, strict=True), strict=True):
            first, second = (self.boxes(y, _CONFIDENT / 2) for y in pair)
            for boxes, others in ((first, second), (second, first)):
                sure = boxes[boxes[:, 4] >= _CONFIDENT]
                is_near = _overlaps(sure, others) >= _SAME_OBJECT
                is_sure_enough = 2 * others[:, 4] >= sure[:, 4:5]
                row += torch.tensor([(is_near & is_sure_enough).any(1).sum(), len(sure)])
        return counts

    def shown(self, output: Tensor) -> Shown:
        return Shown(boxes=self.boxes(output, _CONFIDENT))
