"""Drawn images."""

import pytest
import torch

from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 5, 8), (2, 8, 40), (5, 70, 30)])
def test_no_image_depends_on_its_shard(size):
    whole = drawn_images(size, RngKey(1), slice(0, 9))
    assert whole.shape == (9, *size) and 0 <= whole.min() < whole.max() <= 1
    assert torch.equal(drawn_images(size, RngKey(1), slice(6, 9)), whole[6:])
    assert not torch.equal(drawn_images(size, RngKey(2), slice(0, 9)), whole)
    assert not len(drawn_images(size, RngKey(1), slice(3, 3)))
