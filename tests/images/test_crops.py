"""The views that a quantizer calibrates on."""

import pytest
import torch

from deepinv.execution.rng import RngKey
from deepinv.images.crops import occluded
from deepinv.images.noise import GREY


@pytest.mark.parametrize("channels", [1, 3])
def test_shapes_give_a_flat_image_sharp_edges_however_the_batch_is_split(channels):
    flat = torch.full((4, channels, 48, 64), GREY)
    views = occluded(flat, RngKey(0), slice(0, 4))
    steps = views.diff().abs().flatten(1)
    assert 0 <= views.min() < views.max() <= 1
    assert (steps.amax(1) > 0.3).all()
    assert (steps == 0).float().mean() > 0.8
    assert torch.equal(occluded(flat[1:3], RngKey(0), slice(1, 3)), views[1:3])
