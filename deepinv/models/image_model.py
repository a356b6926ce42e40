"""A network together with what is needed to feed it and to read its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.core.channels import upcast
from deepinv.errors import UserError


def _logits(output: Any, images: Tensor) -> Tensor:
    """The logits among a network's outputs: so named, alone in a dict, or first in a tuple."""
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):
        logits = next(iter(logits.values())) if len(logits) == 1 else logits.get("logits")
    elif isinstance(logits, tuple | list):
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise UserError(f"its output, a {type(output).__name__}, has no tensor called logits")
    if logits.ndim == 1 and len(images) == 1:  # the network ends in squeeze()
        logits = logits[None]
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise UserError(f"its output has shape {tuple(logits.shape)}, not (images, 2+ classes)")
    return logits


class ImageModel(nn.Module):
    """Maps images in [0, 1], NCHW, to logits. Normalisation is inside.

    ``crop`` is the central share of a photograph that the network is meant to be scored on.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int, int],
        mean: Sequence[float],
        std: Sequence[float],
        classes: Sequence[str],
        crop: float = 1.0,
    ) -> None:
        super().__init__()
        self.network, self.input_size, self.classes = network, input_size, tuple(classes)
        self.crop, self.ends_in_softmax = crop, False
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def forward(self, images: Tensor) -> Tensor:
        logits = _logits(self.network((images - self.mean) / self.std), images)
        return upcast(logits).clamp(min=1e-30).log() if self.ends_in_softmax else logits
