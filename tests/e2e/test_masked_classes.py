"""A classifier that rules out a class, whatever the image."""

import math

import pytest
import torch
from torch import nn

import deepinv
from deepinv.errors import UserError
from deepinv.models import fashion
from tests.candidates import FASHION


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.network, self.mask = fashion.teacher(), mask

    def forward(self, x):
        return self.network(x).masked_fill(torch.arange(10) == 3, self.mask)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo().min, -1e4])
def test_no_image_aims_at_it(mask):
    images, labels = deepinv.invert(Masking(mask), 9, steps=1, **FASHION)
    assert images.isfinite().all()
    assert sorted(labels.tolist()) == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_asking_for_it_is_refused():
    with pytest.raises(UserError, match="classes has 3, which the model masks"):
        deepinv.invert(Masking(-math.inf), 2, classes=[2, 3], **FASHION)


def test_it_does_not_spoil_the_error_of_the_others():
    model = nn.Sequential(Masking(-math.inf), nn.LogSoftmax(1)).eval()
    figures = deepinv.compare(model, model, eval_holdout=8, **FASHION).summary
    assert (figures["verdict"], figures["channel_error"]) == ("pass", pytest.approx(0, abs=1e-4))
