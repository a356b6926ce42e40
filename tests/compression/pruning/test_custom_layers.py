"""Layers that are written in other ways than PyTorch's, and what a refusal says of the rest."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.errors import UserError
from tests.compression.pruning.cutting import pruned, wrapped
from tests.reference import close, randn, trained

IMAGES = randn(32, 2, 6, 6)


class Detectron2Conv(nn.Conv2d):
    def forward(self, x):
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return self.norm(x).relu_()


class ConvThatCallsSuper(nn.Conv2d):
    def forward(self, x):
        return self.norm(super().forward(x)).relu()


class ConvThatPads(nn.Conv2d):
    def forward(self, x):
        return self.norm(F.conv2d(F.pad(x, (1, 1, 1, 1)), weight=self.weight)).relu()


def stock_network(padding_mode="zeros"):
    torch.manual_seed(0)
    stages = [
        nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, padding_mode=padding_mode),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )
        for inputs, outputs in ((2, 8), (8, 12), (12, 8))
    ]
    return trained(nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)))


def with_owned_norms(network, kind):
    for index, (conv, norm, _) in enumerate(network[:3]):
        conv.__class__, conv.norm = kind, norm
        network[index] = conv
    return network


def check_pruned_alike(network, stock, tolerance=1e-9):
    student, _ = pruned(wrapped(network), 0.4, IMAGES)
    expected, _ = pruned(wrapped(stock), 0.4, IMAGES)
    close(student(IMAGES), expected(IMAGES), tolerance)


@pytest.mark.parametrize(
    ("kind", "padding_mode"),
    [(Detectron2Conv, "zeros"), (ConvThatCallsSuper, "zeros"), (ConvThatCallsSuper, "reflect")],
)
def test_a_convolution_that_owns_its_norm_is_pruned_like_a_stock_one(kind, padding_mode):
    network = with_owned_norms(stock_network(padding_mode), kind)
    check_pruned_alike(network, stock_network(padding_mode))


def test_a_convolution_that_pads_by_itself_is_pruned_like_a_stock_one():
    network = with_owned_norms(stock_network(), ConvThatPads)
    for conv in network[:3]:
        conv.padding, conv._reversed_padding_repeated_twice = (0, 0), [0] * 4
    check_pruned_alike(network, stock_network())


class HomeMadeNorm(nn.Module):
    """Its tensors are shaped for broadcasting, and it remembers their length."""

    def __init__(self, width):
        super().__init__()
        self.width = width
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(1, width, 1, 1))
        self.register_buffer("running_var", torch.ones(1, width, 1, 1))

    def forward(self, x):
        x = (x - self.running_mean) / (self.running_var + 1e-5).sqrt()
        return x * self.weight.view(self.width, 1, 1) + self.bias[:, None, None]


def with_frozen_norms(network, kind):
    for stage in network[:3]:
        frozen = kind(stage[1].num_features).double()
        for name, tensor in frozen.state_dict().items():
            tensor.copy_(getattr(stage[1], name).detach().view_as(tensor))
        stage[1] = frozen
    return network


@pytest.mark.parametrize("is_owned", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        "torchvision.ops:FrozenBatchNorm2d",
        "timm.layers.norm_act:FrozenBatchNormAct2d",
        "transformers.models.detr.modeling_detr:DetrFrozenBatchNorm2d",
        f"{__name__}:HomeMadeNorm",
    ],
)
def test_a_frozen_batchnorm_is_pruned_like_a_stock_one(path, is_owned):
    module, name = path.split(":")
    network = with_frozen_norms(stock_network(), getattr(pytest.importorskip(module), name))
    if is_owned:
        network = with_owned_norms(network, ConvThatCallsSuper)
    check_pruned_alike(network, stock_network())


class ChannelAffine(nn.Module):
    """A frozen BatchNorm with its statistics folded in, as in Caffe2's models."""

    def __init__(self, norm):
        super().__init__()
        scale = norm.weight.detach() / (norm.running_var + norm.eps).sqrt()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", norm.bias.detach() - scale * norm.running_mean)

    def forward(self, x):
        return x * self.scale.view(1, -1, 1, 1) + self.shift.view(1, -1, 1, 1)


def test_a_frozen_batchnorm_without_statistics_is_pruned_like_a_stock_one():
    network, stock = stock_network(), stock_network()
    for stage in (*network[:3], *stock[:3]):  # both need a place for the refit's offsets
        stage[0].bias = nn.Parameter(torch.zeros(stage[0].out_channels).double())
    for stage in network[:3]:
        stage[1] = ChannelAffine(stage[1])
    check_pruned_alike(network, stock)


class FixedWidth(nn.Module):
    def forward(self, x):
        return x.view(len(x), 8, 6, 6)


class Normalise(nn.Module):
    def forward(self, x):
        return F.normalize(x, dim=1)


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (nn.GroupNorm(1, 8), r"they pass through 1 \(GroupNorm\)"),
        (FixedWidth(), r"1 \(FixedWidth\) does not run with fewer of them"),
        (Normalise(), "removing some changes the others on their way to 2"),
        (nn.Conv2d(8, 8, 1, groups=2), r"1 \(Conv2d\) reads them, and is a grouped convolution"),
    ],
)
def test_a_refusal_names_what_keeps_the_channels(between, cause):
    network = nn.Sequential(
        nn.Conv2d(2, 8, 3, padding=1), between, nn.Conv2d(8, 1, 1), nn.Flatten()
    )
    with pytest.raises(UserError, match=f"at most .* The channels of 0 stay because {cause}"):
        pruned(wrapped(network), 0.9, IMAGES)
