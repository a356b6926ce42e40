"""Which channels go together, what they cost, and the refit."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.compression.pruning import layers
from deepinv.compression.pruning.channel_groups import find_channel_groups
from deepinv.compression.pruning.pruner import Pruner
from deepinv.compression.pruning.saliency import Saliency
from deepinv.evaluation.cost import count_macs
from deepinv.models.image_model import ImageModel
from tests.jobs import views
from tests.reference import close, randn, relative_error, trained


def stage(inputs, outputs, kernel=3, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Joined(nn.Module):
    """A stem, a block of two layers, and a head, joined in one of many ways."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.first = kind, stage(2, 8), stage(8, 12)
        self.middle = {
            "depthwise": stage(12, 12, groups=12),
            "shuffle": nn.ChannelShuffle(2),
            "groupnorm": nn.GroupNorm(1, 12),
        }.get(kind, nn.Identity())
        self.second = stage(12, 16 if kind == "padded" else 8, 1)
        self.head = nn.Linear({"padded": 16, "concat": 16, "flatten": 32}.get(kind, 8), 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.second(self.middle(self.first(x)))
        if self.kind == "concat":
            y = torch.cat((x, y), 1)
        elif self.kind != "flatten":
            y = y + (F.pad(x, (0, 0, 0, 0, 4, 4)) if self.kind == "padded" else x)
        return self.head(F.adaptive_avg_pool2d(y, 2 if self.kind == "flatten" else 1).flatten(1))


def classifier(kind):
    return ImageModel(trained(Joined(kind)), (2, 6, 6), [0.0], [1.0], "abc").double().eval()


def test_the_cost_of_a_channel_is_what_a_refit_cannot_recover():
    x, weights = randn(50, 8) @ randn(8, 8, seed=1), randn(3, 8, seed=2)
    reader = Saliency(weights, x.T @ x, kernel=2)

    def miss(channels):
        rest = x[:, [column for column in range(8) if column // 2 not in channels]]
        return (
            (rest @ torch.linalg.lstsq(rest, x @ weights.T).solution - x @ weights.T).square().sum()
        )

    close(reader.costs(torch.arange(4)[:, None]), torch.stack([miss([i]) for i in range(4)]), 1e-7)
    reader.drop(torch.tensor([[1]]))
    close(reader.costs(torch.tensor([[0, 3]]))[0], miss([0, 1, 3]) - miss([1]), 1e-7)


@pytest.mark.parametrize(
    ("kind", "readers"),
    [
        ("residual", [["first.0", "head"], ["second.0"]]),
        ("depthwise", [["first.0", "head"], ["second.0"]]),
        ("concat", [["first.0", "head"], ["second.0"], ["head"]]),
        ("flatten", [["first.0"], ["second.0"], ["head"]]),
        ("padded", [["second.0"]]),
        ("shuffle", [["first.0", "head"]]),
        ("groupnorm", [["first.0", "head"]]),
    ],
)
def test_only_channels_that_can_go_are_cut(kind, readers):
    teacher, images = classifier(kind), randn(200, 2, 6, 6)
    traced = layers.trace(teacher, teacher.network, images[:2])
    assert [
        sorted(one.readers) for one in find_channel_groups(teacher, traced, images[:2])
    ] == readers
    student = copy.deepcopy(teacher)
    Pruner(teacher, 0.3, images[:2]).prune(student, views(images))
    assert 0.58 < count_macs(student, images) / count_macs(teacher, images) <= 0.7
    assert relative_error(student(images), teacher(images)) < 0.25


def test_channels_that_repeat_others_go_first_and_cost_nothing():
    teacher, images = classifier("padded"), randn(200, 2, 6, 6)
    for tensor in teacher.network.first.state_dict().values():
        if tensor.ndim:
            tensor[6:] = tensor[:6]
    student = copy.deepcopy(teacher)
    plan = Pruner(teacher, 0.4, images[:2]).prune(student, views(images))
    assert len(plan["first.0"]["out"]) == 6
    assert relative_error(student(images), teacher(images)) < 0.02
