"""A network together with what is needed to feed it and to read its answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.models.outputs.kinds import Classification, OutputKind
from deepinv.models.sources.preprocessing import Framing
from deepinv.modules.channels import upcast
from deepinv.modules.outputs import Output


class ImageModel(nn.Module):
    """Maps RGB images in [0, 1], NCHW, to outputs of one ``kind``. Normalisation is inside.

    ``mean`` and ``std`` are of such images, whatever the network takes. ``framing`` fits
    photographs to it. ``ends_in`` names a last activation, which is undone to give logits. A kind
    without classes has one nameless class, so that every image has a label.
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
        framing: Framing | None = None,
        *,
        is_bgr: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.network, self.input_size, self.classes = network, input_size, tuple(classes)
        self.framing = framing or Framing()
        self.is_bgr, self.name = is_bgr, name or type(network).__name__
        self.kind: OutputKind = Classification()
        self.ends_in: str | None = None
        self.wordnet_ids: Sequence[str] = ()  # of the classes, if the user gave them
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    @property
    def crop(self) -> float | None:
        """The central share of a photograph that it is scored on, or ``None`` if stretched."""
        return None if self.framing.is_stretched else self.framing.crop

    @property
    def spread(self) -> Tensor:
        """The spread of its training images: ``std``, unless that only undoes a scale of 255."""
        return torch.where(self.std < 0.02, 0.25, self.std)

    def measured(self) -> nn.Module:
        """The module whose layers hold the statistics that synthesis matches."""
        return self.network

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def normalise(self, images: Tensor) -> Tensor:
        """``images`` as the network takes them."""
        x = (images - self.mean) / self.std
        return x.flip(1) if self.is_bgr else x

    def read(self, output: Any, images: Tensor) -> Output:
        """The network's own ``output`` as one of this model's kind."""
        output = self.kind.select(output, images)
        if self.ends_in == "softmax":
            return upcast(output).clamp(min=1e-30).log()
        if self.ends_in == "sigmoid":
            chance = upcast(output).clamp(1e-30, 1 - 1e-7)
            return chance.log() - (1 - chance).log()
        return output

    def forward(self, images: Tensor) -> Output:
        return self.read(self.network(self.normalise(images)), images)
