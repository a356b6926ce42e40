"""Random numbers that depend on the seed, the step and the sample, never on the world size."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class RngKey:
    """A point in a tree of independent streams. It has no state, so nothing needs saving."""

    seed: int
    path: tuple[int, ...] = ()

    def at(self, *keys: str | int) -> "RngKey":
        """The stream for a purpose, a step or a sample."""
        numbers = (zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys)
        return RngKey(self.seed, (*self.path, *numbers))

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=self.path))

    def normal(self, shard: slice, shape: Sequence[int]) -> Tensor:
        """Standard normal values of ``shape`` for each global index in ``shard``, in float32."""
        values = np.empty((shard.stop - shard.start, *shape), dtype=np.float32)
        for index, row in enumerate(values, start=shard.start):
            self.at(index).generator().standard_normal(out=row, dtype=np.float32)
        return torch.from_numpy(values)

    def integers(self, shard: slice, high: int) -> Tensor:
        """A number below ``high`` for each global index in ``shard``."""
        return torch.from_numpy(self.generator().integers(high, size=shard.stop)[shard])

    def uniform(self, shard: slice) -> Tensor:
        """A number in [0, 1) for each global index in ``shard``."""
        return torch.from_numpy(self.generator().random(shard.stop)[shard])

    def permutation(self, count: int) -> Tensor:
        return torch.from_numpy(self.generator().permutation(count))

    def seed_torch(self, device: torch.device | None = None) -> None:
        """Seed the draws that modules make for themselves, such as initial weights or dropout.

        That is on the CPU and on ``device``. No other GPU's state changes.
        """
        seed = int(self.generator().integers(2**63))
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
