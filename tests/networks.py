"""Small float64 networks for the Jacobian and the tangent kernel, each awkward in its own way."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from deepinv.models import fashion
from deepinv.models.weights.loading import load_weights
from tests.reference import network, randn, trained


class Net(nn.Module):
    """``run(self, x)`` is the forward pass."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def mlp(*sizes, activation=nn.Tanh):
    layers = [(nn.Linear(*pair), activation()) for pair in pairwise(sizes)]
    return nn.Sequential(*[one for pair in layers for one in pair][:-1])


def _tied():
    model = mlp(6, 6, 6, 3)
    model[2].weight = model[0].weight
    return model


def _frozen():
    model = network()
    for weight in (model[0].weight, model[1].bias, model[4].weight, model[8].bias):
        weight.requires_grad_(False)
    return model


def _pair(run):
    return lambda: Net(run, a=nn.Linear(4, 4), b=nn.Linear(4, 3))


def _convolved(run):
    return lambda: Net(run, conv=nn.Conv2d(2, 3, 3), norm=nn.BatchNorm2d(3), b=nn.Linear(27, 2))


def _then_linear(*layers):
    return lambda: nn.Sequential(*(make() for make in layers), nn.Flatten(), nn.LazyLinear(2))


def _residual(m, x):
    y = m.conv(x)
    return m.b((m.norm(y).relu_() + y).flatten(1))


def _attention():
    return nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)


IMAGE, FLAT, TOKENS = (2, 5, 5), (4,), (5, 4)
CASES = {
    "mlp": (lambda: mlp(4, 30, 30, 3), FLAT),
    "more outputs than inputs": (lambda: mlp(4, 6, 9), FLAT),
    "prelu": (lambda: mlp(4, 5, 5, activation=lambda: nn.PReLU(5)), FLAT),
    "batchnorm": (network, IMAGE),
    "tied": (_tied, (6,)),
    "frozen": (_frozen, IMAGE),
    "twice": (_pair(lambda m, x: m.b(m.a(m.a(x).tanh()))), FLAT),
    "tied and transposed": (_pair(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)), FLAT),
    "unused layer": (_pair(lambda m, x: m.b(x)), FLAT),
    "discarded call": (_pair(lambda m, x: (m.a(x), m.b(m.a(2 * x)))[1]), FLAT),
    "in place": (_pair(lambda m, x: m.b(m.a(x.mul_(2)).relu_())), FLAT),
    "checkpoint": (_pair(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False))), FLAT),
    "tokens": (_pair(lambda m, x: m.b(m.a(x).tanh()).mean(1)), TOKENS),
    "time first": (_pair(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().sum(0))), TOKENS),
    "reordered": (_pair(lambda m, x: m.b(m.a(x.flip(0)).tanh().flip(0))), FLAT),
    "two views stacked": (
        _pair(lambda m, x: m.b(m.a(torch.cat((x, -x))).exp().view(2, -1, 4).sum(0))),
        FLAT,
    ),
    "layer on a table": (_pair(lambda m, x: m.b(x @ m.a(randn(20, 4))[:4])), FLAT),
    "view": (_convolved(lambda m, x: m.b(m.norm(m.conv(x)).tanh().view(len(x), -1))), IMAGE),
    "convolution read twice": (_convolved(_residual), IMAGE),
    "convolution applied twice": (
        _convolved(lambda m, x: m.b((m.norm(m.conv(x)) * m.conv(x.sin())).flatten(1))),
        IMAGE,
    ),
    "grouped": (_then_linear(lambda: nn.Conv2d(2, 6, (3, 2), 2, (2, 1), 2, groups=2)), IMAGE),
    "same padding": (_then_linear(lambda: nn.Conv2d(2, 2, 2, padding="same")), IMAGE),
    "reflection": (_then_linear(lambda: nn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")), IMAGE),
    "few positions": (
        _then_linear(lambda: nn.Conv2d(8, 24, 3, groups=2), lambda: nn.BatchNorm2d(24)),
        (8, 3, 4),
    ),
    "many positions": (_then_linear(lambda: nn.Conv2d(1, 2, 2, 2), nn.Tanh), (1, 13, 12)),
    "conv1d": (_then_linear(lambda: nn.Conv1d(5, 3, 2), lambda: nn.BatchNorm1d(3)), TOKENS),
    "conv3d": (_then_linear(lambda: nn.Conv3d(1, 2, 2)), (1, 3, 3, 4)),
    "transposed convolution": (_then_linear(lambda: nn.ConvTranspose2d(2, 2, 2)), IMAGE),
    "other norms": (
        _then_linear(
            lambda: nn.Conv2d(2, 4, 3),
            lambda: nn.GroupNorm(2, 4),
            nn.Tanh,
            lambda: nn.InstanceNorm2d(4, affine=True),
            lambda: nn.LayerNorm((3, 3)),
            lambda: nn.RMSNorm(3),
        ),
        IMAGE,
    ),
    "weight norm": (_then_linear(lambda: parametrizations.weight_norm(nn.Linear(4, 3))), FLAT),
    "attention": (_then_linear(_attention), TOKENS),
    "recurrent": (
        lambda: Net(lambda m, x: m.gru(x.transpose(0, 1))[1][0], gru=nn.GRU(4, 2)),
        TOKENS,
    ),
    "one output": (_pair(lambda m, x: F.softplus(m.a(x)).sum(1)), FLAT),
}


def case(name, samples=5):
    """A model in evaluation mode, and a batch for it."""
    build, shape = CASES[name]
    model, x = build().double().eval(), randn(samples, *shape)
    model(x.clone())  # lazy layers take their sizes
    return trained(model), x


def input_gradient(f, x):
    return torch.func.grad(lambda z: f(z).sum())(x)


def input_gradient_by_autograd(f, x):
    return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]


def teacher():
    model = fashion.build("teacher").eval()
    load_weights(model.network, fashion.TEACHER_WEIGHTS)
    return model


def any_size(classes=10, norm=True):
    """A trained classifier of RGB images."""
    layers = nn.Conv2d(3, 4, 3, 2), *[nn.BatchNorm2d(4)] * norm, nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return trained(nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, classes))).float().eval()
