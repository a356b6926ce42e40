"""A model or a transform that takes a gradient itself, and does not ask to keep its graph."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import deepinv
from tests import reference as ref
from tests.networks import Net, case, mlp
from tests.reference import close, gradients, network, randn, trained


def slope(f, x, keep=False):
    y = f(x)
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=keep)[0]


def value_and_slope(f, x, keep=False):
    return f(x) + slope(f, x, keep).flatten(1)[:, :1]


def curvature(f, x, keep=False):
    return slope(partial(slope, f, keep=keep), x, keep)


def functional(f, x, keep=False):
    y, pulled = torch.autograd.functional.vjp(f, x, f(x).cos(), create_graph=keep)
    return y + pulled.flatten(1)[:, :1]


def check_kernels(model, x, transform, twin, kept):
    expected, vector = ref.ntk(twin, x, transform=kept), randn(len(x), 1)
    assert expected.any()
    close(deepinv.ntk(model, x, transform=transform), expected)
    vector = vector.expand(-1, expected.shape[3])
    for chunk_size in (None, 2):
        close(
            deepinv.ntk_vector_product(
                model, x, vector, transform=transform, chunk_size=chunk_size
            ),
            torch.einsum("nmab,mb->na", expected, vector),
        )
    rows = ref.jacobian(twin, x, kept)
    close(deepinv.jacobian(model, x, transform=transform).view_as(rows), rows)


@pytest.mark.parametrize("transform", [slope, value_and_slope, curvature, functional])
@pytest.mark.parametrize("name", ["mlp", "more outputs than inputs", "conv1d"])
def test_the_kernels_and_the_jacobian(name, transform):
    model, x = case(name, 3)
    model = nn.Sequential(model, nn.Tanh())
    check_kernels(model, x, transform, model, partial(transform, keep=True))


@pytest.mark.parametrize("transform", [slope, value_and_slope, curvature, functional])
@pytest.mark.parametrize("space", ["input", "parameters"])
@pytest.mark.parametrize("training", [False, True])
def test_the_jvp_and_its_penalty(transform, space, training):
    model, x = network().train(training), randn(4, 2, 3, 3)
    v = x.cos() if space == "input" else [randn(*one.shape) for one in model.parameters()]
    twin = ref.primitive(model)

    def kept(f, x):
        return transform(f, x, keep=True) + 0 * f[-1].bias.sum()

    expected = ref.jvp(twin, x.clone().requires_grad_(), v, kept)
    with torch.no_grad():
        found = deepinv.jvp(model, x, v, transform=transform)
    close(found, expected)
    assert not any(one.requires_grad for one in (x, *found))
    penalty = deepinv.jvp_penalty(model, x, v, transform=transform)
    wanted = expected[1].square().sum() / 4
    close(penalty, wanted)
    close(gradients(penalty, model.parameters()), gradients(wanted, twin.parameters()))


def test_a_frozen_model_gives_results_without_a_graph():
    model, x = trained(mlp(4, 5, 2)).requires_grad_(False), randn(3, 4)
    assert not any(one.requires_grad for one in deepinv.jvp(model, x, x, transform=slope))


def test_a_force_field_that_keeps_its_graph_only_in_training():
    def run(m, x):
        return value_and_slope(m.energy, x.requires_grad_(), keep=m.training)

    energy, x = trained(mlp(4, 5, 2)), randn(3, 4)
    model, twin = Net(run, energy=energy).eval(), Net(run, energy=energy)
    check_kernels(model, x, None, twin, None)
    close(deepinv.jvp(model, x, x.cos()), ref.jvp(twin, x, x.cos()))


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_gradients_that_cannot_keep_their_graph_are_refused():
    def by_backward(f, x):
        f(x := x.detach().requires_grad_()).sum().backward()
        return x.grad

    model, x = case("mlp")
    with pytest.raises(ValueError, match=r"calls backward\(\)"):
        deepinv.ntk(model, x, transform=by_backward)
    with pytest.raises(ValueError, match="once_differentiable"):
        deepinv.ntk(model, x, transform=lambda f, x: slope(lambda z: _Square.apply(f(z)).sin(), x))
    assert all(weight.grad is None for weight in model.parameters())
