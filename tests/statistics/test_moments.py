"""The accuracy of moments in float32."""

import pytest
import torch
from torch import nn

import deepinv


@pytest.mark.parametrize("shape", [(16, 8, 112, 112), (3, 5, 263, 257), (200_003, 4)])
def test_many_values_in_channels_last_lose_no_digits(shape):
    """Half of them are equal, as in a flat background, so that roundings do not cancel."""
    x = (torch.randn(shape).relu() + 0.3).movedim(1, -1).contiguous().movedim(-1, 1)
    layer = nn.BatchNorm2d(shape[1]) if x.ndim == 4 else nn.BatchNorm1d(shape[1])
    (found,) = deepinv.record_statistics(nn.Sequential(layer), [x], progress=False).values()
    var, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1, correction=0)
    torch.testing.assert_close((found.mean, found.var), (mean, var), rtol=3e-6, atol=0)
