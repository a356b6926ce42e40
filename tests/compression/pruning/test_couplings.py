"""Layers that are coupled in ways which the dependency graph does not show."""

import torch
from torch import nn

from tests.compression.pruning.cutting import pruned, wrapped
from tests.reference import close, randn

IMAGES = randn(64, 2, 6, 6).sigmoid()


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.ReLU())


def test_a_refit_leaves_tied_weights_alone():
    torch.manual_seed(0)
    layers = [block(2, 32), block(32, 4), block(4, 4), block(4, 4), block(4, 32), block(32, 3)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network[3][0].weight = network[2][0].weight
    student, plan = pruned(wrapped(network), 0.3, IMAGES)
    assert plan and student.network[2][0].weight is student.network[3][0].weight
    close(student.network[2][0].weight, network[2][0].weight, 0)


class Halves(nn.Module):
    """Two maps are joined and split again, so they must stay equally wide."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = block(2, 32), block(32, 16), block(32, 16)
        self.first, self.second = nn.Conv2d(16, 3, 1), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        x = self.stem(x)
        u, v = torch.cat([self.left(x), self.right(x)], 1).chunk(2, 1)
        return (self.first(u) + 0.01 * self.second(v)).mean((2, 3))


def test_maps_that_are_split_into_halves_stay_equally_wide():
    torch.manual_seed(0)
    student, _ = pruned(wrapped(Halves()), 0.3, IMAGES)
    assert student.network.left[0].out_channels == student.network.right[0].out_channels
    assert student(IMAGES).shape == (64, 3)
