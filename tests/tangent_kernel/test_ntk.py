"""The tangent kernel and its product with a vector, against the dense Jacobian."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deepinv
from deepinv.tangent_kernel import contraction, kernel, rows
from tests import reference
from tests.networks import CASES, Net, case, input_gradient, input_gradient_by_autograd, mlp
from tests.ranks import subgroups
from tests.reference import close, randn, relative_error, trained


def matches(model, x1, x2=None, transform=None, **options):
    full = reference.ntk(model, x1, x2, transform=transform)
    diagonal = full.diagonal(0, 2, 3)
    options |= {"transform": transform}
    for kind, expected in (("full", full), ("diagonal", diagonal), ("trace", diagonal.sum(2))):
        close(deepinv.ntk(model, x1, x2, kind=kind, **options), expected)
    vector = randn(full.shape[1], full.shape[3], seed=3)
    product = deepinv.ntk_vector_product(model, x1, vector, x2, **options)
    close(product, torch.einsum("nmab,mb->na", full, vector))


def check_network(name):
    model, x = case(name)
    matches(model, x)
    matches(model, x[:2], randn(4, *x.shape[1:], seed=1), chunk_size=3)


@pytest.mark.parametrize("name", CASES)
def test_every_network(name):
    check_network(name)


@pytest.mark.parametrize("name", CASES)
def test_every_network_on_three_ranks(ranks, name):
    ranks.run(check_network, name)


@pytest.mark.parametrize("factors", [False, True])
@pytest.mark.parametrize(
    "name", ["mlp", "batchnorm", "tied", "twice", "tokens", "grouped", "conv3d", "other norms"]
)
def test_either_contraction_with_no_fallback(name, factors):
    model, x = case(name, 4)
    with (
        mock.patch.object(rows, "factors_are_cheaper", return_value=factors),
        mock.patch.object(rows, "sample_gradients", side_effect=AssertionError),
    ):
        matches(model, x, x[:3].cos())


@pytest.mark.parametrize("name", ["mlp", "batchnorm", "twice", "tokens", "grouped", "conv3d"])
def test_factors_that_are_expanded_in_pieces(name):
    model, x = case(name, 4)
    with (
        mock.patch.object(rows, "factors_are_cheaper", return_value=False),
        mock.patch.object(rows, "factors_are_smaller", return_value=True),
        mock.patch.object(contraction, "_EXPANDED_VALUES", 1),
    ):
        matches(model, x)
        matches(model, x, x[:3].cos())


class _Tripled(torch.autograd.Function):
    """Its backward pass has no derivative, and needs a contiguous gradient."""

    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad.detach().view(-1).view_as(grad)


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.Conv2d(3, 3, 1)])
def test_a_product_through_a_backward_pass_that_autograd_cannot_see(layer):
    def run(m, x):
        y = m.a(x)
        return m.b((_Tripled.apply(y) * y).flatten(1))

    matches(trained(Net(run, a=layer, b=nn.Linear(27, 2))), randn(4, 3, 3, 3))


def check_transform(name, transform):
    matches(*case(name, 4), transform=transform)


@pytest.mark.parametrize(
    "transform", [reference.log_softmax, input_gradient, input_gradient_by_autograd]
)
@pytest.mark.parametrize("name", ["mlp", "tied", "conv1d"])
def test_transforms(ranks, name, transform):
    check_transform(name, transform)
    ranks.run(check_transform, name, transform)


def check_sizes(seed):
    torch.manual_seed(seed)
    first, second, outputs, chunk_size, most = torch.randint(1, 8, (5,)).tolist()
    model = trained(mlp(3, 12, outputs))
    # Small budgets cut the outputs into tiles too, and make rows be computed again.
    with mock.patch.multiple(kernel, _MOST_ROWS=most, _HELD_BYTES=300 * chunk_size):
        for size in (None, chunk_size):
            matches(model, randn(first, 3), chunk_size=size)
            matches(model, randn(first, 3), randn(second, 3, seed=1), chunk_size=size)


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_and_tiles(ranks, seed):
    check_sizes(seed)
    ranks.run(check_sizes, seed)


def check_groups():
    model, x = case("batchnorm")
    matches(model, x[: 1 + dist.get_rank()], sync=False)
    if dist.get_rank() < 2:
        matches(model, x, process_group=subgroups[2])
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    deepinv.ntk(model, randn(30, 2, 5, 5))
    assert max(seen) == 10


def test_groups_and_shards(ranks):
    ranks.run(check_groups)


class Peak(TorchDispatchMode):
    """The most bytes that operators' results held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive |= [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.most = max(self.most, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("function", [deepinv.ntk, deepinv.jacobian])
def test_smaller_chunks_take_less_memory(function):
    layers = nn.Conv2d(1, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1)
    model, x, peaks, results = trained(nn.Sequential(*layers)), randn(9, 1, 12, 12), [], []
    for chunk_size in (1, 3, 9):
        with Peak() as peak:
            options = {"transform": lambda f, x: f(x)[:, :2], "chunk_size": chunk_size}
            results.append(function(model, x, **options))
        peaks.append(peak.most)
    assert peaks[0] < peaks[1] < peaks[2]
    close(results[1:], results[:1] * 2)


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 5e-2)])
@pytest.mark.parametrize("name", ["mlp", "few positions", "many positions", "batchnorm"])
def test_lower_precision(name, autocast, tolerance):
    model, x = case(name, 40)
    expected = reference.ntk(model, x)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = deepinv.ntk(model.float(), x.float())
    assert found.dtype == torch.float32
    assert relative_error(found, expected) < tolerance


def test_a_wide_float32_kernel():
    model, x = trained(nn.Sequential(nn.Conv2d(8, 8, 3), nn.AvgPool2d(6))), randn(20, 8, 8, 8)
    expected = reference.ntk(model, x)
    assert relative_error(deepinv.ntk(model.float(), x.float()), expected) < 1e-5


@pytest.mark.parametrize("sparse", [False, True])
def test_integer_inputs(sparse):
    model = trained(nn.Sequential(nn.Embedding(7, 3, sparse=sparse), nn.Flatten(), nn.Linear(6, 2)))
    matches(model, torch.randint(7, (4, 2)))


def test_bad_arguments():
    model, x = case("mlp")
    assert deepinv.ntk(model, x[:0], x).shape == (0, 5, 3, 3)
    with pytest.raises(ValueError, match="kind must be"):
        deepinv.ntk(model, x, kind="diag")
    with pytest.raises(ValueError, match="5 samples with 3 output"):
        deepinv.ntk_vector_product(model, x, randn(5, 2))
    with pytest.raises(ValueError, match="no parameter that requires grad"):
        deepinv.ntk(model.requires_grad_(False), x)


def _gradient_at_the_convolution(m, x):
    with torch.enable_grad():
        score = (m.norm(a := m.conv(x)).tanh() + a).square().sum()
        return torch.autograd.grad(score, a, create_graph=True)[0].mean((2, 3))


def _hooked_afterwards(m, x):
    y = m.norm(a := m.conv(x))
    if a.requires_grad:
        a.register_hook(lambda gradient: 3 * gradient)
    return y.tanh().mean((2, 3))


def _rounded_unseen(m, x):
    a = m.conv(x)
    a.data = a.data.round()
    return m.norm(a).tanh().mean((2, 3))


@pytest.mark.parametrize("run", [_gradient_at_the_convolution, _hooked_afterwards, _rounded_unseen])
def test_a_model_that_reaches_between_a_convolution_and_its_batchnorm(run):
    model = trained(Net(run, conv=nn.Conv2d(2, 3, 2), norm=nn.BatchNorm2d(3))).eval()
    x = randn(3, 2, 4, 4)
    close(deepinv.ntk(model, x), reference.ntk(model, x))
