"""The forward rule of PyTorch's own BatchNorm, against float64 primitives."""

import pytest
import torch
from torch import nn

import deepinv
from tests import reference as ref
from tests.reference import close, gradients, randn


def results(jvp, layer, x, tangent, order=1):
    """The value and slope, the gradients of a loss on both, and the running statistics."""
    x, tangent = x.clone().requires_grad_(), tangent.clone().requires_grad_()
    value, slope = jvp(layer, x, tangent)
    probe = randn(*x.shape, seed=2)
    loss, leaves = (value.sin() + probe * slope**3).sum(), [x, tangent, *layer.parameters()]
    if order == 2:
        loss = sum(g.square().sum() for g in torch.autograd.grad(loss, leaves, create_graph=True))
    return value, slope, *gradients(loss, leaves), layer.running_mean, layer.running_var


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(5, 3, 2, 4), (4, 3, 1, 1), (2, 1, 3, 1)])
def test_values_and_gradients(shape, layout, order):
    layer = ref.trained(nn.BatchNorm2d(shape[1]))
    twin = ref.primitive(layer)
    x, tangent = (3 + randn(*shape)).to(memory_format=layout), 1 + randn(*shape, seed=1)
    ours = results(deepinv.jvp, layer, x, tangent, order)
    close(ours, results(ref.jvp, twin, x, tangent, order), 1e-8)


def test_bf16_inputs_stay_near_float64():
    layer = ref.trained(nn.BatchNorm2d(3))
    twin = ref.primitive(layer)
    x, tangent = (1 + randn(8, 3, 4, 4)).bfloat16(), randn(8, 3, 4, 4, seed=1).bfloat16()
    ours = results(deepinv.jvp, layer.float(), x, tangent)
    exact = results(ref.jvp, twin, x.double(), tangent.double())
    assert max(map(ref.relative_error, ours, exact)) < 0.03
