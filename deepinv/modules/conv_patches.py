"""A convolution or linear layer as a matrix product: ``rows(output) = patches(input) @ W.mT``."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class ConvGeometry:
    """The kernel, stride and padding of a convolution.

    With no ``kernel``, a linear layer. ``padding`` is in the order that ``F.pad`` takes.
    """

    kernel: Sequence[int] = ()
    stride: Sequence[int] = ()
    dilation: Sequence[int] = ()
    padding: Sequence[int] = ()
    groups: int = 1
    padding_mode: str = "constant"

    def rows(self, x: Tensor) -> Tensor:
        """An output, as (groups, images x positions, channels of a group)."""
        x = x.movedim(1, -1) if self.kernel else x
        return x.reshape(-1, self.groups, x.shape[-1] // self.groups).transpose(0, 1)

    def windows(self, x: Tensor) -> Tensor:
        """A convolution's input, as a view shaped (images, channels, *positions, *kernel)."""
        x = F.pad(x, self.padding, self.padding_mode) if any(self.padding) else x
        steps = zip(self.kernel, self.stride, self.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(steps, start=2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x

    def patches(self, x: Tensor, with_bias: bool) -> Tensor:
        """An input, as (groups, images x positions, values under a kernel), then 1 for a bias."""
        if self.kernel:
            x = self.windows(x).movedim(1, 1 + len(self.kernel)).flatten(1 + len(self.kernel))
        x = x.reshape(-1, self.groups, x.shape[-1] // self.groups).transpose(0, 1)
        return F.pad(x, (0, 1), value=1.0) if with_bias else x

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Weights shaped (outputs, ...), as (groups, outputs of a group, width of a patch)."""
        rows = (
            weight.flatten(1) if bias is None else torch.cat((weight.flatten(1), bias[:, None]), 1)
        )
        return rows.unflatten(0, (self.groups, -1))
