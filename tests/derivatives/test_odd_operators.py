"""Operators, options and threads under which a stock derivative is wrong, or is none at all."""

import copy

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import deepinv
from tests import reference as ref
from tests.autocast import UNDER_AUTOCAST, check_autocast
from tests.networks import Net, case, mlp
from tests.reference import close, gradients, network, randn, trained
from tests.threads import ThreadedParallel, race

OPERATORS = {
    "logcumsumexp": lambda x: x.logcumsumexp(1) + torch.logcumsumexp(900 * x, dim=-1) / 900,
    "det": lambda x: x.det() + linalg.det(x.mT),
    "slogdet": lambda x: x.slogdet().logabsdet * linalg.slogdet(x)[0] + (x @ x.mT).logdet(),
    "solve": lambda x: (
        linalg.solve(x, x.sin(), left=False) + linalg.solve(x, x.cos()[..., 0])[:, None]
    ),
    "l1": lambda x: x.norm(1, 1) + linalg.vector_norm(x, ord=1, dim=2) + F.normalize(x, 1)[:, 0],
    "l2": lambda x: x.norm(dim=1) + linalg.vector_norm(x, dim=2) + F.normalize(x)[:, 0],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_training_through_an_operator(name):
    operator, v, way = OPERATORS[name], randn(2, 5, 5, seed=1), randn(2, 5, 5, seed=2)
    x = (3 * torch.eye(5).roll(1, 0) + randn(2, 5, 5) / 3).requires_grad_()
    close(
        deepinv.jvp(operator, x, v),
        (operator(x), (operator(x + 1e-6 * v) - operator(x - 1e-6 * v)) / 2e-6),
        1e-6,
    )
    ahead, behind, here = (
        deepinv.jvp_penalty(operator, x + step * way, v) for step in (1e-6, -1e-6, 0)
    )
    close((gradients(here, [x])[0] * way).sum(), (ahead - behind) / 2e-6, 1e-5)


def test_a_scan_over_masked_values():
    x = randn(2, 5).requires_grad_()

    def scan(x):
        return x.masked_fill(torch.arange(5) < 2, -torch.inf).logcumsumexp(1)

    close(deepinv.jvp(scan, x, randn(2, 5))[0], scan(x))
    assert gradients(deepinv.jvp_penalty(lambda x: scan(x)[:, 2:], x), [x])[0].isfinite().all()


@pytest.mark.parametrize("chunk_size", [1, 2, None])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: f(x) / len(x),
        lambda f, x: torch.autograd.grad(f(x).mean(), x, create_graph=True)[0],
        lambda f, x: f(x) / f(x).detach().abs().max(),
    ],
)
def test_a_transform_that_depends_on_the_batch_is_refused(transform, chunk_size):
    for function in (deepinv.jacobian, deepinv.ntk):
        with pytest.raises(ValueError, match="on their number"):
            function(*case("mlp"), transform=transform, chunk_size=chunk_size)


KERNELS = [deepinv.ntk, lambda model, x: deepinv.ntk_vector_product(model, x, randn(len(x), 2))]


@pytest.mark.parametrize("function", KERNELS)
@pytest.mark.parametrize("option", [{"max_norm": 0.1}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_embeddings_with_no_derivative_are_refused(kind, option, function):
    model = nn.Sequential(kind(5, 3, **option), nn.Flatten(), nn.LazyLinear(2))
    model[2](model[1](kind(5, 3)(x := torch.randint(5, (4, 2)))))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=next(iter(option))):
        function(model, x)
    close(model.state_dict(), before, 0)


@pytest.mark.parametrize("function", KERNELS)
def test_a_complex_parameter_is_refused(function):
    weight = nn.Parameter(torch.randn(2, dtype=torch.complex128))
    with pytest.raises(ValueError, match="complex"):
        function(Net(lambda m, x: (m.weight * x).abs(), weight=weight), randn(3, 2))


@pytest.mark.parametrize("function", KERNELS)
def test_hooks_on_parameters_gradients_do_not_count(function):
    model, x, calls = trained(mlp(3, 4, 2, activation=nn.PReLU)), randn(4, 3), []
    expected = function(model, x)
    for weight in model.parameters():
        weight.register_hook(lambda gradient: calls.append(0) or gradient.clamp(-0.1, 0.1))
    close(function(model, x), expected)
    assert not calls


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)])
def test_one_sample_whose_tokens_become_an_image(norm):
    def run(m, x):
        image = m.embed(x).mT.reshape(-1, 4, 3, 3)
        return (m.norm(image).flatten(2).mT @ m.table).tanh()[:, :2] + m.norm(image).mean((2, 3))[
            :, :2, None
        ]

    model = Net(run, embed=nn.Linear(2, 4), norm=norm, table=nn.Parameter(torch.empty(4, 2)))
    model, x = trained(model).eval(), randn(1, 9, 2)

    def in_a_pair(f, x):
        return f(torch.cat((x, x)))[:1]

    close(
        deepinv.jacobian(model, x, chunk_size=1).view(1, 4, -1), ref.jacobian(model, x, in_a_pair)
    )
    close(deepinv.ntk(model, x), ref.ntk(model, x, transform=in_a_pair))


@pytest.mark.parametrize("offset", [0, 10, 1000])
def test_a_generator_with_stock_batchnorm_before_data_parallel(offset):
    """The generator's thread has counted ``offset`` nodes, and each replica's thread none."""
    generator, model = (
        trained(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))),
        network().eval(),
    )
    z, v = randn(4, 2, 3, 3), randn(4, 2, 3, 3, seed=1)

    def run(model):
        for _ in range(offset):
            generator[0].bias.neg()
        return gradients(deepinv.jvp_penalty(model, generator(z), v), generator.parameters())

    close(race(lambda: run(ThreadedParallel(model, 2)))[0], run(model))


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_what_autocast_keeps_in_float32(name):
    """The CPU's autocast is given CUDA's rule for one operator."""
    assert check_autocast(name, "cpu") == torch.bfloat16
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def in_float32(x, *args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            return operator(x.float(), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, in_float32, "AutocastCPU")
        assert check_autocast(name, "cpu") == torch.float32
