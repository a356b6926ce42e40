"""Drawn images, and their refinement."""

import pytest
import torch

from deepinv import FeatureStatistics
from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.synthesis.refinement import refined
from tests import kinds


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 5, 8), (2, 8, 40), (5, 70, 30)])
def test_no_image_depends_on_its_shard(size):
    whole = drawn_images(size, RngKey(1), slice(0, 9))
    assert whole.shape == (9, *size) and 0 <= whole.min() < whole.max() <= 1
    assert torch.equal(drawn_images(size, RngKey(1), slice(6, 9)), whole[6:])
    assert not torch.equal(drawn_images(size, RngKey(2), slice(0, 9)), whole)
    assert not len(drawn_images(size, RngKey(1), slice(3, 3)))


def test_refined_images_are_nearer_the_statistics():
    model, images = kinds.wrapped(kinds.build()), drawn_images((3, 8, 12), RngKey(0), slice(0, 8))

    def gap(x):
        with FeatureStatistics(model) as stats:
            model(x)
        return stats.loss()

    assert gap(refined(model, images, RngKey(0), slice(0, 8))) < gap(images)


def test_without_statistics_they_become_confident_and_without_a_gradient_they_stay():
    model = kinds.wrapped(kinds.transformer())
    images = drawn_images((3, 8, 12), RngKey(0), slice(0, 8))
    labels = RngKey(0).at("targets").integers(slice(0, 8), 2**31) % 4
    assert (model(refined(model, images, RngKey(0), slice(0, 8))).argmax(1) == labels).sum() >= 7
    model.network.register_forward_hook(lambda _, __, output: output.detach())
    assert torch.equal(refined(model, images, RngKey(0), slice(0, 8)), images)
