"""A small generator, optimised together with the latents of the current batch."""

import math

import torch
from torch import Tensor, nn

from deepinv.derivatives.sync_batchnorm import SyncBatchNorm
from deepinv.runtime.draws import Draws

LATENT_SIZE = 64


class Generator(nn.Module):
    """Maps a shard of the batch to images in [0, 1].

    It is not told the labels: a conditional generator collapses to one image per class, whereas
    latents that are steered towards a class keep their variety. Every rank holds all latents, so
    that DDP's average gives each the gradient it has in one process.
    """

    def __init__(self, size: tuple[int, int, int], batch_size: int, width: int) -> None:
        super().__init__()
        channels, self.height, self.width = size
        doublings = max(2, math.ceil(math.log2(max(size[1:]) / 8)))
        self.seed_shape = (*(math.ceil(side / 2**doublings) for side in size[1:]), width)
        self.latents = nn.Parameter(torch.zeros(batch_size, LATENT_SIZE))
        self.project = nn.Linear(LATENT_SIZE, math.prod(self.seed_shape))
        layers: list[nn.Module] = [SyncBatchNorm(width, track_running_stats=False)]
        for _ in range(doublings - 1):
            layers += [
                nn.ConvTranspose2d(width, width, 4, 2, 1, bias=False),
                SyncBatchNorm(width, track_running_stats=False),
                nn.LeakyReLU(0.2, inplace=True),
            ]
        self.body = nn.Sequential(*layers, nn.ConvTranspose2d(width, channels, 4, 2, 1))
        self.body.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def restart(self, draws: Draws) -> list[Tensor]:
        """Draw fresh latents, keep the weights, and return the parameters that were redrawn."""
        with torch.no_grad():
            self.latents.copy_(draws.normal(slice(0, len(self.latents)), [LATENT_SIZE]))
        return [self.latents]

    def forward(self, shard: slice) -> Tensor:
        seeds = self.project(self.latents[shard]).unflatten(1, self.seed_shape).permute(0, 3, 1, 2)
        logits = self.body(seeds)[..., : self.height, : self.width]
        return logits.to(self.latents.dtype).sigmoid()
