"""The part of a torchvision detector that maps a batch of images to tensors of fixed shapes."""

from typing import Any

from torch import Tensor, nn


class DetectorHeads(nn.Module):
    """The backbone and the dense head, without anchors or non-maximum suppression.

    A two-stage detector ends at its region proposal network's head. The layers keep their names.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.is_two_stage = detector.backbone, hasattr(detector, "rpn")
        if self.is_two_stage:
            self.rpn = nn.ModuleDict({"head": detector.rpn.head})
        else:
            self.head = detector.head

    def forward(self, images: Tensor) -> Any:
        features = self.backbone(images)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        return (self.rpn["head"] if self.is_two_stage else self.head)(maps)
