"""Small networks whose BatchNorm remembers real inputs, and the images that it remembers."""

import warnings
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from deepinv.models.input_range.conventions import usual_conventions

SIZE = (3, 28, 28)
NAMES = ("0 to 1", "-1 to 1", "ImageNet", "0 to 255")
CONVENTIONS = dict(zip(NAMES, usual_conventions(3, is_bgr=False), strict=True))


@cache
def clothes():
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    return images.expand(-1, 3, -1, -1) / 255, labels.long()


@cache
def photographs():
    """Drawings with about the mean and spread of photographs."""
    images = drawn_images(SIZE, RngKey(0), slice(0, 64))
    return (0.44 + 0.27 * (images - images.mean()) / images.std()).clamp(0, 1)


def small(stem=None, filters=16):
    """A classifier whose first BatchNorm follows ``stem``, which has that many ``filters``."""
    stem = nn.Conv2d(3, filters, 3, 2, 1) if stem is None else stem
    return nn.Sequential(
        *(stem, nn.BatchNorm2d(filters), nn.ReLU()),
        *(nn.Conv2d(filters, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )


@torch.no_grad()
def remembering(network, inputs):
    """``network``, with the running statistics that a long training on ``inputs`` leaves."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    network.train()(inputs)
    return network.eval()


def fitted(network, inputs, labels, steps):
    optimizer = torch.optim.Adam(network.train().parameters(), 1e-2)
    for batch in torch.randint(len(labels), (steps, 16)):
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return network.eval()


def onnx_file(network, path, *, is_folded):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.zeros(1, *SIZE),)
        torch.onnx.export(network, example, path, do_constant_folding=is_folded, dynamo=False)
    return path


def minus_one_to_one():
    """A factory of a network that learned on photographs from -1 to 1."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return remembering(small(), CONVENTIONS["-1 to 1"].normalise(photographs()))
