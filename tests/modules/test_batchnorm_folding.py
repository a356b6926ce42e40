"""Folding BatchNorm into the layer before it."""

import copy

import pytest
from torch import nn
from torch.nn import functional as F

from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from tests import reference as ref
from tests.layers import Wired
from tests.reference import close, gradients, randn


def frozen(model):
    return model.eval().requires_grad_(False)


WIRINGS = {
    "plain": lambda m, x: m.norm(m.conv(x)),
    "read twice": lambda m, x: m.norm(y := m.conv(x)) + y,
    "read without a gradient": lambda m, x: m.norm(y := m.conv(x)) + y.detach(),
    "written in place": lambda m, x: m.norm(m.conv(x).relu_()),
    "shared convolution": lambda m, x: m.norm(m.conv(m.conv(x))),
    "shared norm": lambda m, x: m.norm(m.conv(m.norm(x))),
    "weights read": lambda m, x: m.norm(m.conv(x)) + F.conv2d(x, m.conv.weight),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_folding_keeps_the_function(name):
    model, x = frozen(ref.trained(Wired(WIRINGS[name]))), randn(3, 2, 4, 4).requires_grad_()
    before = copy.deepcopy(model.state_dict())
    folded = with_folded_batchnorm(model, randn(2, 2, 4, 4, seed=1))
    assert isinstance(folded.norm, nn.Identity) == (name == "plain")
    close(folded(x), model(x))
    close(*(gradients(one(x).square().sum(), [x]) for one in (folded, model)))
    close(model.state_dict(), before, 0)
