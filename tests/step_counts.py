"""A ResNet-50 without arithmetic, and a count of what a student's steps ask of the host."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from deepinv.training.trainer import Trainer


def _normalised(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            _normalised(inputs, width, 1),
            nn.ReLU(True),
            _normalised(width, width, 3, stride),
            nn.ReLU(True),
            _normalised(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width
        self.shortcut = nn.Identity() if is_same else _normalised(inputs, 4 * width, 1, stride)
        self.relu = nn.ReLU(True)

    def forward(self, x):
        y = self.branch(x)
        y += self.shortcut(x)
        return self.relu(y)


def thin_resnet50(depths=(3, 4, 6, 3)):
    """It is 4 channels wide where ResNet-50 has 64, and its BatchNorm layers have seen data."""
    layers, inputs = [_normalised(3, 4, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 4
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(inputs, 4 << stage, 2 if stage and not block else 1))
            inputs = 16 << stage
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))
    with torch.no_grad():
        network(torch.randn(8, 3, 32, 32))
    return network


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func.overloadpacket)] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def counted_steps(waits):
    """Yields a list that gains, for each step after the first, its calls by name and its waits."""
    steps, calls, update = [], _Calls(), Trainer.update

    def counting_update(trainer, loss):
        update(trainer, loss)
        if trainer.done > 1:
            steps.append((calls.counts.copy(), list(waits)))
        calls.counts.clear()
        waits.clear()

    with calls, mock.patch.object(Trainer, "update", counting_update):
        yield steps
