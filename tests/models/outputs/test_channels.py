"""The channel error sees every channel, in any layout."""

import pytest
import torch

from deepinv.models.outputs.channels import Channels, channel_error
from tests.reference import close, randn


def detections(seed=0):
    """Boxes in pixels around their cells, and 20 scores that are nearly always low."""
    boxes = 8 * randn(16, 4, 50, seed=seed) + torch.linspace(0, 640, 50)
    return torch.cat((boxes, (3 * randn(16, 20, 50, seed=seed + 1) - 8).sigmoid()), 1)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.mT, lambda x: x.mT[:, None]])
@pytest.mark.parametrize(("lost", "least"), [(slice(4, 24), 0.9), (slice(4, 5), 0.45)])
def test_boxes_do_not_hide_lost_scores(layout, lost, least):
    y = detections()
    x = y.clone()
    x[:, lost] = 0
    assert channel_error([layout(x)], [layout(y)]) > least
    assert channel_error([layout(y * 1.0001)], [layout(y)]) < 0.01


def test_the_cells_do_not_hide_moved_boxes():
    y = detections()
    x = torch.cat((y[:, :4] + 4, y[:, 4:]), 1)
    close(channel_error([x], [y]), 0.5, 0.03)


def test_scores_that_are_low_in_both_do_not_count_and_false_ones_do():
    y = torch.full((3, 1, 8, 8), 3e-6)
    assert channel_error([y + 1e-7], [y]) == 0
    assert channel_error([y + 0.5], [y]) > 0.9


def test_values_that_are_not_finite():
    y = randn(4, 3)
    y[:, 0] = -torch.inf
    assert channel_error([y], [y]) == 0
    assert channel_error([y * torch.nan], [y]) == channel_error([y[:2]], [y]) == torch.inf


@pytest.mark.parametrize("y", [detections(), detections().mT, randn(5), randn(5, 3)])
def test_the_weights_give_the_loss_of_a_small_change(y):
    channels, change = Channels.of(y), 1e-7 * randn(*y.shape, seed=5)
    expected = (channels.weights(y) * change).square().reshape(len(y), -1).sum(1)
    close(channels.loss(y + change, y) / expected, torch.ones_like(expected), 1e-4)
