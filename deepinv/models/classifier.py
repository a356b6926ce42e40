"""A network together with what is needed to feed it and to read its answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    """Maps images in [0, 1], NCHW, to logits. Normalisation is inside."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int, int],
        mean: Sequence[float],
        std: Sequence[float],
        classes: Sequence[str],
    ) -> None:
        super().__init__()
        self.network, self.input_size, self.classes = network, input_size, tuple(classes)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())
