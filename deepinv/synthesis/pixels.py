"""Sources that optimise each image by itself. A rank holds only its own shard."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.context import Context
from deepinv.execution.optimizer import ScaledOptimizer, adam
from deepinv.execution.rng import RngKey
from deepinv.images.noise import GREY, pink_noise
from deepinv.synthesis.image_source import ImageSource, freedom
from deepinv.synthesis.schedule import Size, StepInfo

_GREY_LOGIT = math.log(GREY / (1 - GREY))
_FIELD = {"variety": 1.3, "slope": 1.5}  # more variety would leave many images black or white


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class PyramidSource(ImageSource):
    """An image is the sigmoid of a sum of pixel grids, each twice as fine as the one before.

    Adam moves every grid equally fast, which gives the falling spectrum of a photograph, and
    weight decay erases what the loss has stopped asking for. Colour moves slower than brightness.
    A ``window`` hides the border at first, so that objects form whole and near the centre.

    Under the grids lies a fixed random colour field of contrast ``start``. From grey, all images
    of a small model end with one layout; from fields, they keep the variety that they began with.
    """

    def __init__(
        self,
        size: tuple[int, int, int],
        context: Context,
        *,
        lr: float,
        final_lr: float,
        momentum: float,
        weight_decay: float,
        start: float,
        window: float,
    ) -> None:
        self._context, self._lr = context, lr * freedom(size[1:])
        self._weight_decay, self._window = weight_decay, window * freedom(size[1:])
        self._start, self._final_lr, self._betas = start, final_lr, (momentum, 0.99)
        channels, height, width = size
        levels = max(4, math.ceil(math.log2(max(height, width) / 16)) + 1)
        self._shapes = [
            (channels, math.ceil(height / 2**level), math.ceil(width / 2**level))
            for level in reversed(range(levels))
        ]

    def restart(self, rng: RngKey, shard: slice) -> None:
        precision, self._shard = self._context.precision, shard
        self._grids = [
            (0.02 * precision.place(rng.at(level).normal(shard, shape))).requires_grad_()
            for level, shape in enumerate(self._shapes)
        ]
        self._fields: dict[tuple[int, ...], Tensor] = {}
        if self._start:
            field = pink_noise(self._shapes[-1], rng.at("field"), shard, **_FIELD)
            field = self._start * (precision.place(field).logit(0.03) - _GREY_LOGIT)
            sizes = [shape[1:] for shape in self._shapes]
            self._fields = {one: F.adaptive_avg_pool2d(field, one) for one in sizes}
        inner = adam(self._grids, self._lr, self._betas, eps=1e-12, weight_decay=self._weight_decay)
        self.optimizer = ScaledOptimizer(inner, precision, self._context.group)

    def _images(self, size: Size, progress: float) -> Tensor:
        x = self._grids[0]
        for grid in self._grids[1:]:
            if x.shape[2] >= size[0] and x.shape[3] >= size[1]:
                break
            x = F.interpolate(x, grid.shape[2:], mode="bilinear") + grid
        x = 0.85 * (x + x.mean(1, keepdim=True))
        if self._window and (closed := 1 - progress / 0.8) > 0:
            rows, columns = (
                torch.linspace(-1, 1, side, dtype=x.dtype, device=x.device).square()
                for side in x.shape[2:]
            )
            x = x * (-(self._window * closed * (rows[:, None] + columns)).square()).exp()
        return (x + (self._fields.get(x.shape[2:], 0) + _GREY_LOGIT)).sigmoid()

    def render(self, info: StepInfo) -> Tensor:
        return self._images(info.size, info.progress)

    def _equalise(self) -> None:
        """Give each image's gradient unit length, or one spike would stall Adam for many steps."""
        gradients = [grid.grad for grid in self._grids if grid.grad is not None]
        lengths = gradients[-1].flatten(1).norm(dim=1)
        for gradient in gradients:
            gradient /= lengths.clamp(min=1e-30).view(-1, 1, 1, 1)

    def update(self, info: StepInfo) -> None:
        warmup = 1 if self._start else min(1, (info.step + 1) / 5)
        decay = self._final_lr + (1 - self._final_lr) * _cosine(info.step / info.steps)
        self.optimizer.set_lr(self._lr * warmup * decay)
        self.optimizer.update(self._equalise)

    @torch.no_grad()
    def result(self) -> Tensor:
        return self._images(self._shapes[-1][1:], 1.0)


class PixelSource(ImageSource):
    """DeepInversion's source: normalised pixels that start as noise, and are clipped each step.

    Coarse stages see them through average pooling. Each stage has a new Adam, which warms up for
    a thirtieth of all steps (100 of the paper's 3,000) and then follows a cosine.
    """

    def __init__(
        self, size: tuple[int, int, int], mean: Tensor, std: Tensor, context: Context, *, lr: float
    ) -> None:
        self._size, self._mean, self._std, self._context, self._lr = size, mean, std, context, lr

    def restart(self, rng: RngKey, shard: slice) -> None:
        precision, self._shard = self._context.precision, shard
        self._pixels = precision.place(rng.normal(shard, self._size)).requires_grad_()
        inner = adam([self._pixels], self._lr, (0.5, 0.9))
        self.optimizer = ScaledOptimizer(inner, precision, self._context.group)

    def render(self, info: StepInfo) -> Tensor:
        return F.adaptive_avg_pool2d(self._pixels, info.size) * self._std + self._mean

    def update(self, info: StepInfo) -> None:
        step, steps = info.step - info.stage.start, len(info.stage)
        warmup = math.ceil(info.steps / 30)
        if step == 0:
            self.optimizer.forget([self._pixels])
        rising = step < warmup
        factor = (step + 1) / warmup if rising else _cosine((step - warmup) / (steps - warmup))
        self.optimizer.set_lr(self._lr * factor)
        self.optimizer.update()
        with torch.no_grad():
            self._pixels.clamp_(-self._mean / self._std, (1 - self._mean) / self._std)

    def result(self) -> Tensor:
        return (self._pixels.detach() * self._std + self._mean).clamp(0, 1)
