"""Random numbers that depend on the seed, the step and the sample, never on the world size."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Samples are drawn on a device in blocks of about this many values. Smaller blocks take more
# calls, and larger ones draw more values that lie outside the shard.
_BLOCK_VALUES = 2**14


def _seed_torch(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class RngKey:
    """A point in a tree of independent streams. It has no state, so nothing needs saving.

    A ``shard`` holds the global indices of some samples. Each sample's draws depend on its index
    alone, and not on the other samples in the shard.
    """

    seed: int
    path: tuple[int, ...] = ()

    def at(self, *keys: str | int) -> "RngKey":
        """The stream for a purpose, a step or a sample."""
        numbers = (zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys)
        return RngKey(self.seed, (*self.path, *numbers))

    def _bits(self) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed % 2**64, spawn_key=self.path))

    def generator(self) -> np.random.Generator:
        return np.random.Generator(self._bits())

    def normal(self, shard: slice, shape: Sequence[int]) -> Tensor:
        """Standard normal values of ``shape`` for each sample, in float32 and on the CPU."""
        values = np.empty((shard.stop - shard.start, *shape), dtype=np.float32)
        for index, row in enumerate(values, start=shard.start):
            self.at(index).generator().standard_normal(out=row, dtype=np.float32)
        return torch.from_numpy(values)

    def few_normals(self, shard: slice, shape: Sequence[int]) -> Tensor:
        """As ``normal``, in float64. It is far quicker where each sample needs only a few."""
        pairs = self._uniform(shard, (*shape, 2))  # for the Box-Muller transform
        radii, angles = np.sqrt(-2 * np.log1p(-pairs[..., 0])), 2 * np.pi * pairs[..., 1]
        return torch.from_numpy(radii * np.cos(angles))

    def normal_on(self, device: torch.device, shard: slice, shape: Sequence[int]) -> Tensor:
        """The same kind of values as ``normal``, drawn on ``device`` so that it need not wait.

        A GPU has another generator than the CPU, and so draws other values.
        """
        if shard.start == shard.stop:
            return torch.empty(0, *shape, dtype=torch.float32, device=device)
        block_size = max(1, _BLOCK_VALUES // math.prod(shape))
        blocks = range(shard.start // block_size, math.ceil(shard.stop / block_size))
        seed = int(self.generator().integers(2**62))
        values = []
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for block in blocks:
                _seed_torch(seed + block, device)
                values.append(torch.randn(block_size, *shape, dtype=torch.float32, device=device))
        offset = blocks.start * block_size
        return torch.cat(values)[shard.start - offset : shard.stop - offset]

    def uniform(self, shard: slice, shape: Sequence[int] = ()) -> Tensor:
        """Numbers in [0, 1) of ``shape`` for each sample, in float64 and on the CPU."""
        return torch.from_numpy(self._uniform(shard, shape))

    def _uniform(self, shard: slice, shape: Sequence[int]) -> np.ndarray:
        bits = self._bits().advance(shard.start * math.prod(shape))
        return np.random.Generator(bits).random((shard.stop - shard.start, *shape))

    def integers(self, shard: slice, high: int) -> Tensor:
        """A number below ``high`` for each sample."""
        return (self.uniform(shard) * high).long()

    def permutation(self, count: int) -> Tensor:
        return torch.from_numpy(self.generator().permutation(count))

    def seed_torch(self, device: torch.device | None = None) -> None:
        """Seed the draws that modules make for themselves, such as initial weights or dropout.

        That is on the CPU and on ``device``. No other GPU's state changes.
        """
        _seed_torch(int(self.generator().integers(2**63)), device)
