"""Small models built from parts that are odd but legal. Each part maps (N, 4, H, W) to the same."""

import random
import warnings
import weakref
from functools import partial
from types import MethodType, SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

from tests.networks import Net
from tests.reference import randn


def conv(kernel=1, **options):
    return nn.Conv2d(4, 4, kernel, padding=kernel // 2, dtype=torch.float64, **options)


class Tap(nn.Module):
    """Its forward pass reads what a hook has stored. ``hang`` makes that hook."""

    def __init__(self, hang):
        super().__init__()
        self.first, self.second, self.store = conv(), conv(), {}
        self.first.register_forward_hook(hang(self))

    def keep(self, layer, args, output):
        self.mid = output

    def forward(self, x):
        y = self.second(self.first(x).tanh())
        return y + (self.store.pop(self.first) if self.store else self.mid).sin()


class Keeper:
    def __init__(self, owner):
        self.owner = owner

    def __call__(self, layer, args, output):
        self.owner.mid, self.latest = output, output


def _by_a_global(owner):
    return eval("lambda layer, args, y: setattr(model, 'mid', y)", {"model": owner})


def _by_a_namespace(owner):
    held = SimpleNamespace(owners=[owner])
    return lambda layer, args, y: setattr(held.owners[0], "mid", y)


def _by_a_builtin(owner):
    put = owner.store.__setitem__
    return lambda layer, args, y: put(layer, y)


def _weakly(reference, get):
    return lambda layer, args, y: setattr(get(reference), "mid", y)


HOOKS = {
    "method": lambda m: m.keep,
    "closure": lambda m: lambda layer, args, y: setattr(m, "mid", y),
    "default": lambda m: lambda layer, args, y, m=m: setattr(m, "mid", y),
    "partial": lambda m: partial(Tap.keep, m),
    "decorated": lambda m: torch.enable_grad()(m.keep),
    "object": Keeper,
    "object's method": lambda m: Keeper(m).__call__,
    "global": _by_a_global,
    "namespace": _by_a_namespace,
    "builtin": _by_a_builtin,
    "weak reference": lambda m: _weakly(weakref.ref(m), lambda reference: reference()),
    "weak proxy": lambda m: _weakly(weakref.proxy(m), lambda proxy: proxy),
    "runs a layer": lambda m: lambda layer, args, y: setattr(m, "mid", m.second(y)),
}


class Squashing(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(2 * x.tanh() + 1)


class Symmetric(nn.Module):
    def forward(self, weight):
        return (weight + weight.transpose(0, 1)) / 2


def _changed(change, kernel=1):
    def build():
        with warnings.catch_warnings(action="ignore"):  # the older weight_norm is deprecated
            change(layer := conv(kernel))
        return layer

    return build


def _patched(layer):
    stock = layer.forward
    layer.forward = lambda x: stock(x).tanh() + layer.bias[:, None, None]


def _bound(layer):
    layer.forward = MethodType(lambda self, x: nn.Conv2d.forward(self, x.cos()), layer)


def _tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def _listed():
    part = Net(lambda m, x: F.conv2d(m.order[0](x).tanh(), m.weights["w"]), a=conv())
    part.order, part.weights = [part.a], {"w": part.a.weight}
    return part


def _masked():
    part = Net(lambda m, x: F.conv2d(x, m.a.weight * m.mask, m.a.bias), a=conv())
    part.register_buffer("mask", torch.rand(4, 4, 1, 1) < 0.7)
    return part


def _attend(m, x):
    tokens = x.flatten(2).mT
    mask = tokens.new_full([tokens.shape[1]] * 2, -torch.inf).triu(1)
    return F.scaled_dot_product_attention(m.q(tokens), tokens, tokens, mask).mT.reshape(x.shape)


def _overwrite(m, x):
    y = m.a(x)
    y[:, :2] *= 2
    y += x
    return y.masked_fill_(y > 1, 0.5)


PARTS = {
    **{f"hook: {name}": partial(Tap, hang) for name, hang in HOOKS.items()},
    "pre-hook": _changed(lambda m: m.register_forward_pre_hook(lambda _, args: args[0].sin())),
    "output hook": _changed(
        lambda m: m.register_forward_hook(lambda _, args, y: y * args[0].cos())
    ),
    "gradient hook": _changed(lambda m: m.weight.register_hook(lambda gradient: gradient + 0)),
    "patched forward": _changed(_patched),
    "bound forward": _changed(_bound),
    "weight norm": _changed(lambda m: parametrizations.weight_norm(m, dim=None), 3),
    "older weight norm": _changed(nn.utils.weight_norm),
    "spectral norm": _changed(parametrizations.spectral_norm),
    "older spectral norm": _changed(lambda m: nn.utils.spectral_norm(m)(randn(1, 4, 1, 1))),
    "parametrized": _changed(
        lambda m: parametrize.register_parametrization(m, "weight", Symmetric())
    ),
    "pruning mask": _changed(lambda m: prune.random_unstructured(m, "weight", 0.3), 3),
    "frozen": _changed(lambda m: m.requires_grad_(False)),
    "tied": _tied,
    "twice": lambda: nn.Sequential(*[conv(), nn.BatchNorm2d(4), nn.Tanh()] * 2),
    "listed": _listed,
    "masked weight": _masked,
    "masked attention": lambda: Net(_attend, q=nn.Linear(4, 4)),
    "in place": lambda: Net(_overwrite, a=conv(3, groups=2)),
    "block": lambda: nn.Sequential(conv(3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
    "squashing norm": lambda: nn.Sequential(conv(), Squashing(4)),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(inplace=True)),
    "scan": lambda: Net(lambda m, x: m.a(x).logcumsumexp(1), a=conv()),
}


def build(names, seed=0):
    """Maps (N, 2, H, W) to (N, 3), in float64. Two calls give equal, separate models."""
    torch.manual_seed(seed)
    stem = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh()
    head = nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    model = nn.Sequential(*stem, *(PARTS[name]() for name in names), *head).double().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 1.5)
    return model


SEEDS = range((len(PARTS) + 1) // 2)


def drawn(seed):
    """The names of three parts: the next two in turn, and one at random."""
    names, chance = list(PARTS), random.Random(seed)
    chosen = [names[(seed + i * len(SEEDS)) % len(names)] for i in range(2)]
    return chance.sample([*chosen, chance.choice(names)], 3)
