"""A small generator, optimised together with the latents of the current batch."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, convert_sync_batchnorm
from deepinv.execution.context import Context
from deepinv.execution.optimizer import ScaledOptimizer, adam
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.execution.state import State, fill
from deepinv.options import GeneratorOptions
from deepinv.synthesis.image_source import ImageSource
from deepinv.synthesis.schedule import StepInfo
from deepinv.synthesis.stack import Stack

LATENT_SIZE = 64


class Generator(nn.Module):
    """Maps a shard of the batch to images in [0, 1], through layers of ``hidden`` channels.

    It is not told the labels: a conditional generator collapses to one image per class, whereas
    latents that are steered towards a class keep their variety. Every rank holds all latents, so
    that DDP's average gives each the gradient it has in one process.
    """

    def __init__(self, size: tuple[int, int, int], batch_size: int, hidden: int) -> None:
        super().__init__()
        channels, self.height, self.width = size
        doublings = max(2, math.ceil(math.log2(max(size[1:]) / 8)))
        self.seed_shape = (*(math.ceil(side / 2**doublings) for side in size[1:]), hidden)
        self.latents = nn.Parameter(torch.zeros(batch_size, LATENT_SIZE))
        self.project = nn.Linear(LATENT_SIZE, math.prod(self.seed_shape))
        layers: list[nn.Module] = [SyncBatchNorm(hidden, track_running_stats=False)]
        for _ in range(doublings - 1):
            layers += [
                nn.ConvTranspose2d(hidden, hidden, 4, 2, 1, bias=False),
                SyncBatchNorm(hidden, track_running_stats=False),
                nn.LeakyReLU(0.2, inplace=True),
            ]
        self.body = nn.Sequential(*layers, nn.ConvTranspose2d(hidden, channels, 4, 2, 1))
        self.body.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, shard: slice) -> Tensor:
        seeds = self.project(self.latents[shard]).unflatten(1, self.seed_shape).permute(0, 3, 1, 2)
        logits = self.body(seeds)[..., : self.height, : self.width]
        return logits.to(self.latents.dtype).sigmoid()


class MetaWeights:
    """Starting weights from which a few steps fit a batch (Fang et al. 2022).

    Their first-order gradient is ``start - adapted + the last gradient of the adapted weights``.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float, precision: Precision) -> None:
        self._weights, self._last = weights, [torch.zeros_like(weight) for weight in weights]
        self._starts = [weight.detach().clone() for weight in weights]
        without_loss_scaling = replace(precision, name="fp32")
        self._optimizer = ScaledOptimizer(
            adam(self._starts, lr, (0.5, 0.999)), without_loss_scaling
        )

    def state_dict(self) -> State:
        return {"starts": self._optimizer.state_dict(), "last": self._last}

    def load_state_dict(self, state: State) -> None:
        self._optimizer.load_state_dict(state["starts"])
        fill(self._last, state["last"])

    def store_gradients(self) -> None:
        for weight, last in zip(self._weights, self._last, strict=True):
            if weight.grad is not None:
                last.copy_(weight.grad.nan_to_num(0, 0, 0))  # fp16 skips such a step

    @torch.no_grad()
    def learn_and_reset(self) -> None:
        for start, weight, last in zip(self._starts, self._weights, self._last, strict=True):
            start.grad = start - weight + last
        self._optimizer.update()
        for start, weight in zip(self._starts, self._weights, strict=True):
            weight.copy_(start)


class GeneratorSource(ImageSource):
    """Images from a generator network.

    Each group has fresh latents. It starts from the last weights, or from meta-learned ones.
    """

    def __init__(
        self,
        size: tuple[int, int, int],
        group_size: int,
        context: Context,
        options: GeneratorOptions,
    ) -> None:
        context.rng.at("weights", "generator").seed_torch(context.world.device)
        network = context.place(Generator(size, group_size, options.width))
        convert_sync_batchnorm(network, **context.group.options)
        self._latents, self._precision = network.latents, context.precision
        self._parallel = context.world.data_parallel(network)
        self._weights = [weight for weight in network.parameters() if weight is not self._latents]
        # Less momentum would amplify the rounding errors by which world sizes differ.
        inner = adam(self._weights, options.lr, (0.8, 0.99))
        inner.add_param_group({"params": [self._latents], "lr": options.latent_lr})
        self.optimizer = ScaledOptimizer(inner, context.precision)
        self._meta = None
        if options.meta_lr:
            self._meta = MetaWeights(self._weights, options.meta_lr, context.precision)

    def start(self, rng: RngKey, stack: Stack) -> None:
        all_latents = slice(0, len(self._latents))
        with torch.no_grad():
            rng = rng.at("source", stack.groups.start)
            self._latents.copy_(rng.normal(all_latents, [LATENT_SIZE]))
        self.optimizer.forget([self._latents])
        if self._meta is not None:
            self._meta.learn_and_reset()
            self.optimizer.forget(self._weights)

    def image_state(self) -> State:
        """The images have no state of their own: ``state_dict`` holds the latents too."""
        return {}

    def resume(self, rng: RngKey, stack: Stack, image_state: State) -> None:
        pass

    def update(self, info: StepInfo) -> None:
        self.optimizer.update(None if self._meta is None else self._meta.store_gradients)

    def render(self, stack: Stack, info: StepInfo) -> Tensor:
        with self._precision.autocast():
            images = self._parallel(stack.shard)
        self._latest = images.detach()
        return images

    def result(self) -> Tensor:
        """The images of the last step. Its update goes to the next group, which saves a pass."""
        return self._latest

    def state_dict(self) -> State:
        return {
            "descent": self.optimizer.state_dict(),
            "meta": None if self._meta is None else self._meta.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["descent"])
        if self._meta is not None:
            self._meta.load_state_dict(state["meta"])
