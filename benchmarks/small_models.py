"""Classifiers and regressors that ``compare_verdicts.py`` trains, each in about a minute."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.io import decode_image

from deepinv.images.idx import read_idx

FASHION = Path("/usr/share/datasets/fashion-mnist")
_BATCH_SIZE = 64
_TEST_IMAGES = 3000


class Examples(NamedTuple):
    """Images in [0, 1], with their classes or their values."""

    images: Tensor
    targets: Tensor


# Gives the "train" or the "test" split, from the benchmark's data folder.
Source = Callable[[Path, str], Examples]


@cache
def cifar(data: Path, split: str) -> Examples:
    folders = sorted((data / "cifar10" / split).iterdir())
    files = [(path, k) for k, folder in enumerate(folders) for path in sorted(folder.iterdir())]
    images = torch.stack([decode_image(str(path), "RGB") for path, _ in files]) / 255
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
    return Examples(images[order], torch.tensor([label for _, label in files])[order])


@cache
def fashion(data: Path, split: str) -> Examples:
    found = read_idx(FASHION, "train" if split == "train" else "t10k")
    return Examples(found.images[:20_000] / 255, found.labels[:20_000])


def only(classes: list[int], source: Source) -> Source:
    def read(data: Path, split: str) -> Examples:
        images, labels = source(data, split)
        rows, places = (labels[:, None] == torch.tensor(classes)).nonzero().T
        return Examples(images[rows], places)

    return read


def pairs(source: Source) -> Source:
    """Two images side by side, which makes 100 classes of ten."""

    def read(data: Path, split: str) -> Examples:
        images, labels = source(data, split)
        left, right = torch.randint(len(labels), (2, 20_000))
        return Examples(
            torch.cat((images[left], images[right]), 3), 10 * labels[left] + labels[right]
        )

    return read


def turned(source: Source) -> Source:
    """Each image in four orientations, which makes 40 classes of ten."""

    def read(data: Path, split: str) -> Examples:
        images, labels = source(data, split)
        images, labels = images[:5000], labels[:5000]
        views = torch.stack([images.rot90(turns, (2, 3)) for turns in range(4)], 1)
        return Examples(views.flatten(0, 1), (4 * labels[:, None] + torch.arange(4)).flatten())

    return read


def dimmed(source: Source) -> Source:
    """Dark images of low contrast."""

    def read(data: Path, split: str) -> Examples:
        images, labels = source(data, split)
        return Examples((255 * (0.03 + 0.2 * images)).round() / 255, labels)

    return read


def boxes(data: Path, split: str) -> Examples:
    """A piece of clothing on a dim CIFAR image, with the corners of its box in pixels."""
    pieces, grounds = fashion(data, split).images[:5000], cifar(data, split).images
    images, corners = 0.4 * grounds.clone(), torch.empty(len(pieces), 4)
    for image, piece, box in zip(images, pieces, corners, strict=True):
        side = int(torch.randint(12, 25, ()))
        left, top = torch.randint(33 - side, [2]).tolist()
        place = image[:, top : top + side, left : left + side]
        place.copy_(place.maximum(F.interpolate(piece[None], side, mode="bilinear")[0]))
        box.copy_(torch.tensor([left, top, left + side, top + side]))
    return Examples(images, corners)


def tilts(data: Path, split: str) -> Examples:
    """A piece of clothing, with the angle by which it was turned, in radians."""
    images = fashion(data, split).images
    angles = torch.empty(len(images)).uniform_(-1, 1)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack((cos, -sin, zero, sin, cos, zero), 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return Examples(F.grid_sample(images, grid, align_corners=False), angles[:, None])


def block(narrow: int, wide: int, stride: int = 1, norm: bool = True) -> nn.Sequential:
    convolution = nn.Conv2d(narrow, wide, 3, stride, 1, bias=not norm)
    return nn.Sequential(convolution, nn.BatchNorm2d(wide) if norm else nn.Identity(), nn.ReLU())


class Residual(nn.Sequential):
    def __init__(self, narrow: int, wide: int, stride: int) -> None:
        super().__init__(block(narrow, wide, stride), block(wide, wide))

    def forward(self, x: Tensor) -> Tensor:
        x = self[0](x)
        return x + self[1](x)


def separable(narrow: int, wide: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(narrow, narrow, 3, stride, 1, groups=narrow, bias=False),
        nn.BatchNorm2d(narrow),
        nn.ReLU6(),
        nn.Conv2d(narrow, wide, 1, bias=False),
        nn.BatchNorm2d(wide),
        nn.Hardswish(),
    )


class Recipe(NamedTuple):
    """A network of a stem and three more stages, whose last map is pooled to ``cells``."""

    source: Source
    width: int
    steps: int
    stage: Callable[[int, int, int], nn.Module] = block
    cells: tuple[int, int] = (1, 1)
    smoothing: float = 0.0  # of the labels
    weight_decay: float = 0.05

    def network(self, channels: int, outputs: int) -> nn.Module:
        width = self.width
        has_norm = any(isinstance(one, nn.BatchNorm2d) for one in self.stage(1, 1, 1).modules())
        return nn.Sequential(
            block(channels, width, norm=has_norm),
            self.stage(width, 2 * width, 2),
            self.stage(2 * width, 4 * width, 2),
            self.stage(4 * width, 4 * width, 2),
            nn.AdaptiveAvgPool2d(self.cells),
            nn.Flatten(),
            nn.Linear(4 * width * self.cells[0] * self.cells[1], outputs),
        )


class Trained(NamedTuple):
    """A network, the ``mean`` and ``std`` that it is fed with, and its test images."""

    network: nn.Module
    mean: float
    std: float
    test: Examples


def fitted(
    network: nn.Module,
    path: Path,
    steps: int,
    loss: Callable[[], Tensor],
    weight_decay: float = 0.0,
) -> nn.Module:
    """``network`` after ``steps`` steps on ``loss``, or with the weights that ``path`` has kept."""
    if not path.exists():
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
        for _ in range(steps):
            with torch.enable_grad():
                optimizer.zero_grad()
                loss().backward()
            optimizer.step()
            schedule.step()
        save_file({k: v.contiguous() for k, v in network.state_dict().items()}, path)
    network.load_state_dict(load_file(path))
    return network


def trained(recipe: Recipe, data: Path, path: Path) -> Trained:
    torch.manual_seed(0)
    train, test = recipe.source(data, "train"), recipe.source(data, "test")
    mean, std = round(float(train.images.mean()), 3), round(float(train.images.std()), 3)
    is_regressor = train.targets.is_floating_point()
    outputs = train.targets.shape[1] if is_regressor else int(train.targets.max()) + 1
    network = recipe.network(train.images.shape[1], outputs)
    if is_regressor:
        nn.init.constant_(network.get_parameter("6.bias"), float(train.targets.mean()))

    def loss() -> Tensor:
        rows = torch.randint(len(train.targets), [_BATCH_SIZE])
        images = (train.images[rows] - mean) / std
        if is_regressor:
            return F.smooth_l1_loss(network(images), train.targets[rows], beta=0.1)
        shifted = images.roll(torch.randint(-2, 3, [2]).tolist(), (2, 3))
        logits = network(shifted.contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(logits, train.targets[rows], label_smoothing=recipe.smoothing)

    fitted(network, path, recipe.steps, loss, recipe.weight_decay)
    shown = Examples(test.images[:_TEST_IMAGES], test.targets[:_TEST_IMAGES])
    return Trained(network.eval(), mean, std, shown)


unnormalised = partial(block, norm=False)

# The halves were fixed before any of these was trained.
FIRST_HALF = {
    "cifar-plain": Recipe(cifar, width=16, steps=1800),
    "cifar-narrow": Recipe(cifar, width=4, steps=800),
    "cats-and-dogs": Recipe(only([3, 5], cifar), width=16, steps=1200),
    "cifar-turned": Recipe(turned(cifar), width=16, steps=2000, stage=separable, smoothing=0.1),
    "fashion-pairs": Recipe(pairs(fashion), width=12, steps=1500, cells=(1, 2)),
    "fashion-without-norm": Recipe(fashion, width=12, steps=2000, stage=unnormalised),
    "cifar-overfitted": Recipe(cifar, width=24, steps=2000, cells=(4, 4), weight_decay=0.0),
    "vehicles-overfitted": Recipe(only([0, 1, 8, 9], cifar), width=12, steps=1800, stage=Residual),
    "cifar-long": Recipe(cifar, width=24, steps=3000),
    "cars-and-trucks": Recipe(only([1, 9], cifar), width=8, steps=500),
    "fashion-brief": Recipe(fashion, width=16, steps=600),
    "three-shoes": Recipe(only([5, 7, 9], fashion), width=4, steps=150),
    "coats-and-shirts": Recipe(only([4, 6], fashion), width=8, steps=600, smoothing=0.1),
    "cifar-without-norm": Recipe(cifar, width=16, steps=1000, stage=unnormalised, cells=(2, 2)),
    "cifar-dimmed": Recipe(dimmed(cifar), width=12, steps=600),
    "boxes": Recipe(boxes, width=12, steps=2000, cells=(4, 4)),
}
SECOND_HALF = {
    "cifar-residual": Recipe(cifar, width=12, steps=1500, stage=Residual),
    "planes-and-ships": Recipe(only([0, 8], cifar), width=16, steps=800, stage=separable),
    "animals": Recipe(only([2, 3, 4, 5, 7], cifar), width=12, steps=1000, smoothing=0.1),
    "cifar-pairs": Recipe(pairs(cifar), width=16, steps=1200, cells=(1, 2)),
    "fashion-turned": Recipe(turned(fashion), width=12, steps=1500, stage=Residual),
    "four-tops": Recipe(only([0, 2, 4, 6], fashion), width=16, steps=1500, stage=separable),
    "tilts": Recipe(tilts, width=12, steps=2000, cells=(2, 2)),
}
