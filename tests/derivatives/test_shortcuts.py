"""The fast forward rules, against float64 primitives."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import deepinv
from tests import reference as ref
from tests.reference import close, gradients, network, randn


def test_one_sample_whose_gradient_has_odd_strides():
    x, rows = randn(1, 4, 1, 5).requires_grad_(), randn(5, 4, 1, 1, seed=1).transpose(0, 3)
    layer = ref.trained(deepinv.SyncBatchNorm(4))
    close(*(torch.autograd.grad(one(x), x, rows) for one in (layer, ref.primitive(layer))))


def relu_network(inplace):
    layers = list(network())
    layers[2], layers[5] = nn.ReLU(inplace), nn.Tanh()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("inner", [None, "input", "weights"])
def test_the_forward_shortcuts_with_a_backward_pass_inside(inplace, inner):
    def transform(f, x):
        if inner is None:
            return f(x)
        points = [x] if inner == "input" else [f[0].weight, f[3].weight]
        found = torch.autograd.grad(f(x).sin().sum(), points, create_graph=True)
        return torch.cat([one.flatten() for one in found])

    model, x = relu_network(inplace), randn(4, 2, 3, 3).requires_grad_()
    plain = ref.primitive(relu_network(False))
    ours = deepinv.jvp(model, x, x.detach().cos(), transform=transform)
    theirs = ref.jvp(plain, x, x.detach().cos(), transform)
    close(ours, theirs)
    close(
        gradients(ours[1].square().sum(), [x, *model.parameters()]),
        gradients(theirs[1].square().sum(), [x, *plain.parameters()]),
    )


def test_the_second_derivative_of_a_penalty():
    model, x = relu_network(True), randn(4, 2, 3, 3)
    plain = ref.primitive(relu_network(False))
    results = []
    for net, penalty in ((model, deepinv.jvp_penalty), (plain, ref.penalty)):
        (slope,) = torch.autograd.grad(penalty(net, x, x.cos()), net[0].weight, create_graph=True)
        results.append(gradients(slope.square().sum(), net.parameters()))
    close(*results)


@pytest.mark.parametrize("moving", ["input", "weight", "bias"])
def test_batchnorm_never_multiplies_by_a_symbolic_zero(moving):
    """PyTorch finds the shape of such a product in Python, which takes longer than the layer."""
    layer, x, slow = ref.trained(nn.BatchNorm2d(4)).eval(), randn(3, 4, 2, 2), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            slow.extend([func] if "_efficientzerotensor" in str(func) else [])
            return func(*args, **(kwargs or {}))

    with Watch():
        deepinv.jvp(layer, x, x.cos() if moving == "input" else {moving: randn(4)})
    assert not slow
