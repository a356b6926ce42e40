"""Layers that forward mode must pass through, and models that hold a recorder."""

import io

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv import FeatureStatistics
from tests import reference as ref
from tests.reference import randn


class Call(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def tokens(x):
    return x.flatten(2).mT


def attend(**options):
    return Call(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options))


# Each maps (N, 4, 4, 4) to something.
LAYERS = {
    "batch": nn.BatchNorm2d(4),
    "batch-eval": nn.BatchNorm2d(4).eval(),
    "sync": nn.SyncBatchNorm(4),
    "ours": deepinv.SyncBatchNorm(4),
    "torch.batch_norm": Call(
        lambda x: torch.batch_norm(x, None, None, None, None, True, 0, 0.1, False)
    ),
    "instance": nn.InstanceNorm2d(4, affine=True),
    "instance-tracked": nn.InstanceNorm2d(4, track_running_stats=True),
    "instance-eval": nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "layer": nn.LayerNorm([4, 4]),
    "torch.layer_norm": Call(lambda x: torch.layer_norm(x, [4])),
    "group": nn.GroupNorm(2, 4),
    "rms": nn.RMSNorm(4),
    "local": nn.LocalResponseNorm(2),
    "normalize": Call(F.normalize),
    "weight-norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "var": Call(lambda x: x / x.var(1, keepdim=True) + x.std(0) + torch.var_mean(x, 0)[0]),
    "softmax": nn.Softmax(1),
    "softmax2d": nn.Softmax2d(),
    "softmin": nn.Softmin(1),
    "log-softmax": nn.LogSoftmax(-1),
    "methods": Call(lambda x: x.softmax(dim=0) + torch.log_softmax(x, 1) + x.logsumexp((0, 1))),
    "cross-entropy": Call(
        lambda x: F.cross_entropy(x, torch.ones(3, 4, 4).long(), reduction="none")
    ),
    "numpy-names": Call(
        lambda x: torch.softmax(x, axis=-1) + x.log_softmax(axis=2) + x.logsumexp(axis=0)
    ),
    "checkpoint": Call(lambda x, f: checkpoint(f, x.sin(), use_reentrant=False), nn.LayerNorm(4)),
    "checkpoint-ours": Call(
        lambda x, f: checkpoint(f, x.sin(), use_reentrant=False), deepinv.SyncBatchNorm(4)
    ),
    "hardsigmoid": nn.Hardsigmoid(),
    "hardsigmoid-in-place": nn.Hardsigmoid(inplace=True),
    "attention": attend(),
    "attention-causal": attend(is_causal=True, scale=0.3),
    "attention-flags": attend(attn_mask=torch.ones(4, 4).tril(-1).bool()),
    "attention-bias": attend(attn_mask=randn(4, 4)),
    "attention-grouped": Call(
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)
    ),
    "multihead": Call(lambda x, f: f(*[tokens(x)] * 3)[0], nn.MultiheadAttention(4, 2)),
    "encoder": Call(
        lambda x, f: f(tokens(x)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    ),
    "max-pool": nn.MaxPool2d(2),
    "adaptive-pool": nn.AdaptiveAvgPool2d(3),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "transposed": nn.ConvTranspose2d(4, 2, 2),
    **{
        name: getattr(nn, name)()
        for name in ("GELU", "PReLU", "Softplus", "LogSigmoid", "Sigmoid", "GLU", "SiLU", "Mish")
    },
    **{
        f"{name}-in-place": getattr(nn, name)(inplace=True)
        for name in (
            "ReLU",
            "ReLU6",
            "LeakyReLU",
            "ELU",
            "SELU",
            "CELU",
            "SiLU",
            "Mish",
            "Hardswish",
        )
    },
}


class Owner(nn.Module):
    """Makes its recorder in ``__init__``, and returns the loss from ``forward``."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.stats = FeatureStatistics(self)

    def forward(self, x):
        with self.stats:
            output = self.body(x)
        return output, self.stats.loss()


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


class Frozen(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x):
        return (x - self.running_mean[:, None, None]) / self.running_var[:, None, None].sqrt()


def frozen(model):
    return model.eval().requires_grad_(False)


def both_losses(model, x):
    with FeatureStatistics(model) as stats:
        output = model(x)
    return output, stats.loss() + output.square().sum()


def expected_loss(model, x):
    return ref.statistics_loss(model, x) + model(x).square().sum()


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), wiring

    def forward(self, x):
        return self.wiring(self, x).flatten(1)
