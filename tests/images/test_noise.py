"""1/f noise and random crops."""

import pytest
import torch

from deepinv.execution.rng import RngKey
from deepinv.images.noise import pink_noise
from deepinv.images.views import random_crops
from tests.reference import close


def test_the_amplitude_halves_with_each_octave():
    power = (
        torch.fft.rfft2(pink_noise((3, 64, 64), RngKey(0), slice(0, 200), variety=1)).abs().square()
    )
    octaves = power.mean((0, 1))[0, [2, 4, 8]].sqrt()
    close(octaves[:-1] / octaves[1:], torch.full([2], 2.0), 0.1)


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 5, 8), (2, 9, 4)])
def test_no_image_depends_on_its_shard(size):
    def made(shard):
        return random_crops(
            pink_noise(size, RngKey(1), shard), RngKey(2), shard, flip=True, tint=0.3
        )

    whole = made(slice(0, 5))
    assert whole.shape == (5, *size) and 0 <= whole.min() <= whole.max() <= 1
    close(made(slice(2, 4)), whole[2:4], 1e-6)
    assert not len(made(slice(3, 3)))
