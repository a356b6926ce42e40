"""Sources that optimise each image by itself. A rank holds only its own images."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.optimizer import ScaledOptimizer, adam
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.execution.state import State
from deepinv.images.drawing import drawn_images
from deepinv.images.noise import GREY, shaped_noise
from deepinv.images.tone import Tone
from deepinv.images.views import jitter
from deepinv.options import PyramidOptions
from deepinv.synthesis.image_source import ImageSource
from deepinv.synthesis.schedule import Size, StepInfo
from deepinv.synthesis.stack import Stack

ImageSize = tuple[int, int, int]

_GREY_LOGIT = math.log(GREY / (1 - GREY))
_BORDER_VISIBLE_FROM = 0.8  # as a share of the steps
_WARMUP_STEPS = 5  # of the learning rate, for images that start grey
_MIN_LEVELS = 4  # of a pyramid
_COARSEST_SIDE = 16  # at most, of a pyramid's first grid
_GRID_NOISE = 0.02  # the standard deviation with which a grid starts
_FINAL_SHIFT = 0.1  # of a drawn image, as a share of its side


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def colour_fields(white: Tensor, rng: RngKey, shard: slice) -> Tensor:
    """Smooth fields of random colour from ``white`` noise, as logits that are 0 for grey."""
    # More variety would leave many images black or white.
    return shaped_noise(white, rng, shard, variety=1.3, slope=1.5).logit(eps=0.03) - _GREY_LOGIT


class PyramidSource(ImageSource):
    """An image is the sigmoid of a sum of pixel grids, each twice as fine as the one before.

    Adam moves every grid equally fast, which gives the falling spectrum of a photograph, and
    weight decay erases what the loss has stopped asking for. Colour moves slower than brightness.
    A ``window`` hides the border at first, so that objects form whole and near the centre.

    Under the grids lies a fixed random colour field of contrast ``start``. From grey, all images
    of a small model end with one layout; from fields, they keep the variety that they began with.
    """

    def __init__(self, size: ImageSize, precision: Precision, options: PyramidOptions) -> None:
        self._size, self._precision, self._options = size, precision, options
        channels, height, width = size
        levels = max(_MIN_LEVELS, math.ceil(math.log2(max(height, width) / _COARSEST_SIDE)) + 1)
        self._shapes = [
            (channels, math.ceil(height / 2**level), math.ceil(width / 2**level))
            for level in reversed(range(levels))
        ]

    def start(self, rng: RngKey, stack: Stack) -> None:
        options, precision = self._options, self._precision
        self._grids = []
        for level, shape in enumerate(self._shapes):
            noise = rng.at("grid", level).normal_on(precision.device, stack.images, shape)
            self._grids.append((_GRID_NOISE * precision.place(noise)).requires_grad_())
        self._fields: dict[tuple[int, ...], Tensor] = {}  # by size
        if options.start:
            channels, height, width = self._size
            shape = channels + 1, height, width
            white = rng.at("field").normal_on(precision.device, stack.images, shape)
            self._set_colour_fields(
                options.start * colour_fields(white, rng.at("field"), stack.images)
            )
        betas = options.momentum, 0.99
        inner = adam(self._grids, options.lr, betas, eps=1e-12, weight_decay=options.weight_decay)
        self.optimizer = ScaledOptimizer(inner, precision, stack.ranks)

    def _set_colour_fields(self, field: Tensor) -> None:
        field = self._precision.place(field)
        self._fields = {
            shape[1:]: F.adaptive_avg_pool2d(field, shape[1:]) for shape in self._shapes
        }

    def image_state(self) -> State:
        """With the colour fields, which another kind of device would draw differently."""
        return super().image_state() | {"field": self._fields.get(self._size[1:])}

    def resume(self, rng: RngKey, stack: Stack, image_state: State) -> None:
        super().resume(rng, stack, image_state)
        if image_state["field"] is not None:
            self._set_colour_fields(image_state["field"])

    def _images(self, size: Size, progress: float) -> Tensor:
        x = self._grids[0]
        for grid in self._grids[1:]:
            if x.shape[2] >= size[0] and x.shape[3] >= size[1]:
                break
            x = F.interpolate(x, grid.shape[2:], mode="bilinear") + grid
        x = 0.85 * (x + x.mean(1, keepdim=True))  # brightness moves twice as fast as colour
        window = self._options.window * (1 - progress / _BORDER_VISIBLE_FROM)
        if window > 0:
            rows = torch.linspace(-1, 1, x.shape[2], dtype=x.dtype, device=x.device)
            columns = torch.linspace(-1, 1, x.shape[3], dtype=x.dtype, device=x.device)
            squared_radius = rows.square()[:, None] + columns.square()
            vignette = torch.exp(-(window * squared_radius).square())
            x = x * vignette
        return (x + (self._fields.get(x.shape[2:], 0) + _GREY_LOGIT)).sigmoid()

    def render(self, stack: Stack, info: StepInfo) -> Tensor:
        return self._images(info.size, info.progress)

    def _normalise_gradients(self) -> None:
        """Give each image's gradient unit length, or one spike would stall Adam for many steps."""
        gradients = [grid.grad for grid in self._grids if grid.grad is not None]
        lengths = gradients[-1].flatten(1).norm(dim=1)
        for gradient in gradients:
            gradient /= lengths.clamp(min=1e-30).view(-1, 1, 1, 1)

    def update(self, info: StepInfo) -> None:
        options = self._options
        warmup = 1 if options.start else min(1, (info.step + 1) / _WARMUP_STEPS)
        decay = options.final_lr + (1 - options.final_lr) * _cosine(info.step / info.steps)
        self.optimizer.set_lr(options.lr * warmup * decay)
        self.optimizer.update(self._normalise_gradients)

    @torch.no_grad()
    def result(self) -> Tensor:
        return self._images(self._size[1:], progress=1.0)


class DrawnSource(ImageSource):
    """An image starts as drawn shapes and strokes, and grids of four cell sizes are added to it."""

    def __init__(self, size: ImageSize, precision: Precision, lr: float, tone: Tone | None) -> None:
        self._size, self._precision, self._lr, self._tone = size, precision, lr, tone

    def start(self, rng: RngKey, stack: Stack) -> None:
        self._rng, self._numbers = rng, stack.images
        self._drawn = self._precision.place(drawn_images(self._size, rng, stack.images))
        count, channels, height, width = self._drawn.shape
        self._grids = []
        for cell in (1, 2, 4, 8):
            shape = count, channels, math.ceil(height / cell), math.ceil(width / cell)
            self._grids.append(self._drawn.new_zeros(shape).requires_grad_())
        inner = adam(self._grids, self._lr, (0.5, 0.9))
        self.optimizer = ScaledOptimizer(inner, self._precision, stack.ranks)

    def _images(self) -> Tensor:
        fine, *coarse = self._grids
        smooth = sum(F.interpolate(grid, self._size[1:], mode="bilinear") for grid in coarse)
        images = (self._drawn + (fine + smooth)).clamp(0, 1)
        return images if self._tone is None else self._tone(images)

    def render(self, stack: Stack, info: StepInfo) -> Tensor:
        return self._images()

    def _drop_undefined(self) -> None:
        """Drawings have flat areas, in which the slope of a root or of a norm is undefined."""
        for grid in self._grids:
            if grid.grad is not None:
                grid.grad.nan_to_num_(0, 0, 0)

    def update(self, info: StepInfo) -> None:
        self.optimizer.update(self._drop_undefined)

    @torch.no_grad()
    def result(self) -> Tensor:
        """Shifted once more, since an image overfits the model at the position that it had."""
        rng = self._rng.at("moved")
        return jitter(self._images(), rng, self._numbers, shift=_FINAL_SHIFT, flip=False)


class PixelSource(ImageSource):
    """DeepInversion's source: normalised pixels that start as noise, and are clipped each step.

    Coarse stages see them through average pooling. Each stage has a new Adam, which warms up for
    a thirtieth of all steps (100 of the paper's 3,000) and then follows a cosine.
    """

    def __init__(
        self, size: ImageSize, precision: Precision, lr: float, *, mean: Tensor, std: Tensor
    ) -> None:
        self._size, self._precision, self._lr = size, precision, lr
        self._mean, self._std = mean, std

    def start(self, rng: RngKey, stack: Stack) -> None:
        noise = rng.at("pixels").normal_on(self._precision.device, stack.images, self._size)
        self._pixels = self._precision.place(noise).clone().requires_grad_()
        inner = adam([self._pixels], self._lr, (0.5, 0.9))
        self.optimizer = ScaledOptimizer(inner, self._precision, stack.ranks)

    def render(self, stack: Stack, info: StepInfo) -> Tensor:
        return F.adaptive_avg_pool2d(self._pixels, info.size) * self._std + self._mean

    def update(self, info: StepInfo) -> None:
        step, steps = info.step - info.stage.start, len(info.stage)
        warmup = math.ceil(info.steps / 30)
        if step == 0:
            self.optimizer.forget([self._pixels])
        factor = (
            (step + 1) / warmup if step < warmup else _cosine((step - warmup) / (steps - warmup))
        )
        self.optimizer.set_lr(self._lr * factor)
        self.optimizer.update()
        with torch.no_grad():
            self._pixels.clamp_(-self._mean / self._std, (1 - self._mean) / self._std)

    def result(self) -> Tensor:
        return (self._pixels.detach() * self._std + self._mean).clamp(0, 1)
