"""A tiny teacher of 28-pixel images. Released run folders name it, so it must never change."""

import torch
from torch import nn

TEACHER = ["model=custom", "model.factory=tests.tiny:teacher"]
TEACHER += ["model.input_size=[1,28,28]", "model.mean=[0.3]", "model.std=[0.4]"]


def teacher():
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 4, 4), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(72, 10)),
    )
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim:  # whole numbers over a power of two are the same on every processor
            values = torch.randint(-64, 64, tensor.shape, generator=generator) / 256
            tensor.copy_(values + name.endswith(("running_var", "1.weight", "4.weight")))
    return model
