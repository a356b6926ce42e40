"""A torchvision detector as a body with outputs of fixed shapes, and a tail that decodes them."""

from typing import Any

import torch
from torch import Tensor, nn

from deepinv.imports import import_optional
from deepinv.models.image_model import Body
from deepinv.modules.copies import shallow_copy

DETECTION_KEYS = ("boxes", "scores", "labels")


class _Given(nn.Module):
    """Stands in for a part of a detector whose output is known."""

    def __init__(self, output: Any = None) -> None:
        super().__init__()
        self.output = output

    def forward(self, *inputs: Any) -> Any:
        return self.output

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        """As a transform that has resized nothing."""
        return detections


def _detections(shell: Any, images: Tensor, maps: list[Tensor], head_outputs: Any) -> Any:
    """Run a detector's own ``forward`` after its head. It needs only the others' shapes."""
    image_list = import_optional("torchvision").models.detection.image_list.ImageList
    height, width = images.shape[2:]
    detector: Any = shallow_copy(shell).eval()
    detector.transform = _Given((image_list(images, [(height, width)] * len(images)), None))
    detector.backbone = _Given(dict(enumerate(maps)))
    detector.head = _Given(head_outputs)
    return detector(list(images))


class _Decoder(nn.Module):
    """Maps the outputs of a head, for one image of a fixed size, to its ``DETECTION_KEYS``."""

    def __init__(
        self, shell: nn.Module, image: Tensor, maps: list[Tensor], keys: list[str]
    ) -> None:
        super().__init__()
        self._shell = shell
        self._image = torch.zeros_like(image[:, :1])
        self._maps = [torch.zeros_like(features[:, :1]) for features in maps]
        self._keys = keys

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        head_outputs = dict(zip(self._keys, tensors, strict=True))
        found = _detections(self._shell, self._image, self._maps, head_outputs)[0]
        return tuple(found[key] for key in DETECTION_KEYS)


class DetectorHeads(Body):
    """The backbone and the dense head, without anchors or non-maximum suppression.

    A two-stage detector ends at its region proposal network's head, and has no tail. The layers
    keep their names.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone = detector.backbone
        self.is_two_stage = hasattr(detector, "rpn")
        self._shell: nn.Module | None = None  # the detector without its layers
        if self.is_two_stage:
            self.rpn = nn.ModuleDict({"head": detector.rpn.head})
        else:
            self.head = detector.head
            shell = shallow_copy(detector)
            shell.transform = shell.backbone = shell.head = _Given()
            vars(self)["_shell"] = shell  # as a child, it would be among the layers

    @property
    def has_tail(self) -> bool:
        return self._shell is not None

    def drop_tail(self) -> None:
        self._shell = None

    def _maps(self, images: Tensor) -> list[Tensor]:
        features = self.backbone(images)
        return [features] if isinstance(features, Tensor) else list(features.values())

    def forward(self, images: Tensor) -> Any:
        head = self.rpn["head"] if self.is_two_stage else self.head
        return head(self._maps(images))

    def whole(self, images: Tensor) -> Any:
        maps = self._maps(images)
        return _detections(self._shell, images, maps, self.head(maps))

    def decoder(self, image: Tensor) -> tuple[nn.Module, list[Tensor]]:
        """The tail for one image of that size, and an example of its inputs."""
        assert self._shell is not None
        maps = self._maps(image)
        head_outputs = self.head(maps)
        return _Decoder(self._shell, image, maps, list(head_outputs)), list(head_outputs.values())
