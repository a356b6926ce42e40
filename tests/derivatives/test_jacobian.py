"""``deepinv.jacobian`` against one backward pass for each row."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import deepinv
from deepinv.derivatives import jacobians
from tests import reference
from tests.networks import CASES, case, input_gradient, input_gradient_by_autograd, mlp
from tests.reference import close, network, randn, trained

FUNCTIONS = [
    deepinv.jacobian,
    deepinv.ntk,
    lambda model, x: deepinv.ntk_vector_product(model, x, randn(len(x), 3)),
]


def matches(model, x, transform=None, **options):
    found = deepinv.jacobian(model, x, transform=transform, **options)
    expected = reference.jacobian(model, x, transform)
    close(found.reshape(expected.shape), expected)
    return found


@pytest.mark.parametrize("name", CASES)
def test_every_network(name):
    model, x = case(name)
    assert matches(model, x).shape == (*model(x.clone()).shape, *x.shape[1:])


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_chunks(seed):
    torch.manual_seed(seed)
    inputs, outputs, samples, chunk_size = torch.randint(1, 9, (4,)).tolist()
    matches(trained(mlp(inputs, 5, outputs)), randn(samples, inputs), chunk_size=chunk_size)


@pytest.mark.parametrize("samples", [5, 4])
def test_prelu_with_as_many_samples_as_outputs_and_one_fewer(samples):
    model, x = case("prelu", samples)
    matches(model, x)
    close(deepinv.ntk(model, x), reference.ntk(model, x))


@pytest.mark.parametrize(
    "transform", [reference.log_softmax, input_gradient, input_gradient_by_autograd]
)
@pytest.mark.parametrize("name", ["mlp", "batchnorm", "more outputs than inputs"])
def test_transforms(name, transform):
    matches(*case(name, 3), transform)


@pytest.mark.parametrize(("outputs", "unused"), [(9, "_by_rows"), (2, "_by_columns")])
def test_the_mode_follows_the_shapes(outputs, unused):
    with mock.patch.object(jacobians, unused, side_effect=AssertionError):
        matches(trained(mlp(4, 5, outputs)), randn(3, 4))


def test_an_operator_whose_forward_mode_gives_zeros():
    @torch.library.custom_op("deepinv_tests::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    tripled.register_autograd(lambda _, grad: 3 * grad)
    model = trained(mlp(2, 4, 7))
    model.register_forward_hook(lambda _, __, y: tripled(y))
    x, vector = randn(3, 2), randn(3, 7, seed=1)
    matches(model, x)
    expected = torch.einsum("nmab,mb->na", reference.ntk(model, x), vector)
    close(deepinv.ntk_vector_product(model, x, vector), expected)
    with pytest.raises(NotImplementedError, match=r"tripled.* has no forward rule"):
        deepinv.jvp(lambda x: x + tripled(x), x, x)
    close(deepinv.jvp(lambda x: x + tripled(x.detach()), x, x)[1], x)


def test_a_large_mlp_twice():
    model, x = mlp(784, 1000, 1000, 10, activation=nn.ReLU), torch.randn(100, 784)
    first, second = deepinv.jacobian(model, x.requires_grad_()), deepinv.jacobian(model, x)
    assert torch.equal(first, second)
    assert all(one.grad is None for one in (x, *model.parameters()))
    close(first[:2], reference.jacobian(model, x[:2].detach()), 1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_is_touched(function, mode):
    model, x = case("frozen")
    model[8].weight.grad = torch.ones_like(model[8].weight)
    before, state, expected = copy.deepcopy(model), torch.get_rng_state(), function(model, x)
    with mode():
        found = function(nn.DataParallel(model) if not torch.cuda.is_available() else model, x)
    close(found, expected)
    assert not found.requires_grad
    assert torch.equal(state, torch.get_rng_state())
    close(model.state_dict(), before.state_dict(), 0)
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        assert ours.grad is None or (ours is model[8].weight and (ours.grad == 1).all())


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), "coupled.*'1' is in train"),
        (lambda: Centred(4, 3), "coupled.*depends on the others"),
        (lambda: nn.Sequential(nn.Linear(4, 3), nn.Dropout()), "random numbers"),
        (lambda: nn.Sequential(nn.Linear(4, 3), nn.Flatten(0)), "not a row for each"),
    ],
)
def test_models_with_no_per_sample_derivative(function, build, message):
    with pytest.raises(ValueError, match=message):
        function(build().double(), randn(5, 4))


def test_bad_arguments():
    model, x = network().eval(), randn(2, 2, 4, 4)
    with pytest.raises(ValueError, match="chunk_size"):
        deepinv.jacobian(model, x, chunk_size=0)
    with pytest.raises(RuntimeError, match="no gradient reached the input"):
        deepinv.jacobian(model, x, transform=lambda f, x: f(x.detach()))
    with pytest.raises(TypeError, match="tuple"):
        deepinv.jacobian(lambda x: (x, x), x)
    assert deepinv.jacobian(model, x[:0]).shape == (0, 3, 2, 4, 4)
