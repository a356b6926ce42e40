"""Random views of images."""

import torch

from deepinv.execution.rng import RngKey
from deepinv.images.views import on_backdrops
from tests.reference import close, randn


def test_a_share_of_the_images_gets_a_smooth_border_however_they_are_sharded():
    images = randn(200, 2, 24, 40).sigmoid()
    whole = on_backdrops(images, RngKey(1), slice(0, 200), 0.4)
    shards = (slice(0, 7), slice(7, 7), slice(7, 200))
    close(torch.cat([on_backdrops(images[one], RngKey(1), one, 0.4) for one in shards]), whole)
    changed = (whole != images).flatten(1).any(1)
    assert 60 < changed.sum() < 100 and 0 <= whole.min() <= whole.max() <= 1
    roughness = whole[changed].diff(dim=3).abs().mean((0, 1))
    assert roughness[0, 0] < 0.3 * roughness[12, 20]
