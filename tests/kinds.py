"""A tiny trained-looking network for each kind of output, and a tiny transformer."""

import torch
from torch import nn

from deepinv.models.sources.metadata import NetworkInfo
from deepinv.models.wrapping import wrap
from deepinv.options import ModelOptions
from tests.commands import cpu_context
from tests.reference import trained

FED = {"input_size": (3, 8, 12), "mean": 0.5, "std": 0.25}
OVERRIDES = ["model.input_size=[3,8,12]", "model.mean=[0.5]", "model.std=[0.25]"]


class Net(nn.Module):
    def __init__(self, form, width, norm):
        super().__init__()
        norms = {"batch": nn.BatchNorm2d, "group": lambda width: nn.GroupNorm(1, width)}
        self.body = nn.Sequential(
            *(nn.Conv2d(3, width, 3, padding=1), norms[norm](width), nn.ReLU()),
            *(nn.Conv2d(width, width, 1), norms[norm](width), nn.ReLU(), nn.Conv2d(width, 4, 1)),
        )
        self.form = form
        self.register_buffer("odd", torch.ones(1).as_strided([1], [0]), persistent=False)

    def forward(self, x):
        maps = self.body(x)
        vector = maps.mean((2, 3))
        return {
            "logits": lambda: vector,
            "chances": lambda: vector.sigmoid(),
            "single": lambda: vector[:, 0],
            "pixels": lambda: {"out": maps, "aux": maps[:, :2]},
            "mask": lambda: maps[:, :1].sigmoid(),
            "pooled": lambda: {"last_hidden_state": maps, "pooler_output": vector},
            "boxes": lambda: {"boxes": maps[..., ::4, ::4].sigmoid(), "more": (vector, None)},
            "filtered": lambda: [{"boxes": one[one > 0]} for one in maps],
        }[self.form]()


class Ending(nn.Module):
    """Two linear heads on shared features, of which ``end`` makes the output."""

    def __init__(self, end, width=8, seed=0):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
        self.first, self.second, self.end = nn.Linear(width, 4), nn.Linear(width, 3), end
        trained(self, seed).float().eval()

    def forward(self, x):
        features = self.body(x).mean((2, 3))
        return self.end(self.first(features), self.second(features))


def wrapped(network, info=None, **changes):
    info = info or NetworkInfo(network, (3, 8, 12), [0.5], [0.25])
    return wrap("model", info, ModelOptions().model_copy(update=changes), cpu_context()).eval()


def build(form="logits", width=8, norm="batch"):
    return trained(Net(form, width, norm)).float().eval()


class Transformer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 4)
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width)
        )

    def forward(self, x):
        x = self.patches(x).flatten(2).mT
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + (query @ key.mT / 3).softmax(-1) @ value
        return self.head((x + self.mlp(x)).mean(1))


def transformer():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = Transformer().eval()
    model.head.weight.data *= 50  # as sure of its classes as a trained model
    return model


# By kind of output: the form of ``build``, and what ``output`` must be set to.
KINDS = {
    "classification": ("logits", "auto"),
    "multilabel": ("chances", "auto"),
    "segmentation": ("pixels", "auto"),
    "embedding": ("pooled", "auto"),
    "raw": ("boxes", "auto"),
}
