"""Loss terms as users write them, right and wrong."""

import torch
from torch import nn


def brightness(batch, sign=1):
    return sign * batch.images.mean((1, 2, 3))


def make_brightness(sign):
    return lambda batch: brightness(batch, sign)


class Brightness(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.register_buffer("sign", torch.full((1, 1), float(sign)))

    def forward(self, batch):
        return (brightness(batch)[:, None] @ self.sign).mean()


def unreduced(batch):
    return batch.images


def full_size(batch):
    return (batch.images - torch.ones(28, 28)).mean()


def detached(batch):
    return brightness(batch).detach()
