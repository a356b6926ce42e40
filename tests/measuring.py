"""Small networks that are really trained, to classify or to measure a bright box."""

import copy
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

FED = {"input_size": (3, 16, 16), "mean": 0.5, "std": 0.25}
OVERRIDES = ["model.input_size=[3,16,16]", "model.mean=[0.5]", "model.std=[0.25]"]

# What a network learns from a box's corners, which lie between 0 and 1.
TARGETS = {
    "quarter": lambda corners: 2 * (corners[:, 0] > 0.25) + (corners[:, 1] > 0.25),
    "side": lambda corners: (corners[:, 0] > 0.25).long(),
    "corners": lambda corners: corners,
    "pixels": lambda corners: 16 * corners,
    "centred": lambda corners: 8 * (corners - corners.mean(0)),
    "edge": lambda corners: corners[:, 2:3],
    "age": lambda corners: 50 + 20 * corners[:, :1],
}


def boxes(count, seed=0):
    """Images of a bright box on noise, and its corners."""
    generator = torch.Generator().manual_seed(seed)
    low = torch.rand(count, 2, generator=generator) / 2
    high = low + 0.2 + 0.3 * torch.rand(count, 2, generator=generator)
    places = torch.linspace(0, 1, 16)
    inside = (places >= low[..., None]) & (places <= high[..., None])
    mask = inside[:, 0, None, :] & inside[:, 1, :, None]
    noise = 0.6 * torch.rand(count, 3, 16, 16, generator=generator)
    return noise + 0.4 * mask[:, None], torch.cat((low, high), 1)


def untrained(outputs=4, width=8):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(width)
        return nn.Sequential(
            *(nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, 2, 1), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * width, 16), nn.ReLU(), nn.Linear(16, outputs)),
        ).eval()


@cache
@torch.enable_grad()
def _trained(target):
    images, corners = boxes(1024)
    labels = TARGETS[target](corners)
    is_measured = labels.is_floating_point()
    network = untrained(labels.shape[1] if is_measured else int(labels.max()) + 1).train()
    if is_measured:
        network[-1].bias.data = labels.mean(0)
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    criterion = F.mse_loss if is_measured else F.cross_entropy
    for batch in torch.arange(1024).repeat(4).split(32):
        optimizer.zero_grad()
        criterion(network((images[batch] - 0.5) / 0.25), labels[batch]).backward()
        optimizer.step()
    return network.eval()


def trained(target):
    return copy.deepcopy(_trained(target))


@torch.no_grad()
def relative_error(result, network):
    """On new boxes: the root mean square of each output's error over its spread."""
    images, _ = boxes(256, seed=1)
    found, expected = result(images), network((images - 0.5) / 0.25)
    return float(((found - expected).square().mean(0) / expected.var(0)).mean().sqrt())
