"""Each public function, on seeded random models of odd parts, against float64 autograd.

The references run on a second build of the model, so that they rely on no copy of it.
"""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import deepinv
from deepinv.execution.precision import Precision
from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from deepinv.modules.copies import faithful_copy
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.teacher import fastest_copy
from tests import reference as ref
from tests.odd_models import SEEDS, build, drawn
from tests.reference import close, gradients, randn

X = randn(3, 2, 3, 3)


@pytest.fixture(params=SEEDS)
def models(request):
    """One for deepinv, which must be left as it was, and one for the reference."""
    model, plain = (build(drawn(request.param), request.param) for _ in range(2))
    if request.param % 2:
        model(randn(3, 2, 3, 3, seed=9))  # leaves stale attributes, of a shape that fits
    before = copy.deepcopy(model.state_dict())
    yield model, plain
    close(model.state_dict(), before, 0)


def in_a_pair(f, x):
    """On the CPU, PyTorch's BatchNorm gives a lone sample a wrong gradient for some strides."""
    return f(torch.cat((x, x)))[:1]


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def slope_by_differences(model, direction, value, step=1e-6):
    values = []
    for move in (step, -2 * step, step):
        with torch.no_grad():
            for name, weight in trainable(model).items():
                weight += move * direction[name]
        values.append(value().detach())
    return (values[0] - values[1]) / (2 * step)


def test_derivatives(models):
    model, plain = models
    v, direction = (
        randn(*X.shape, seed=1),
        {k: torch.randn_like(w) for k, w in trainable(plain).items()},
    )
    jacobian = ref.jacobian(plain, X, in_a_pair)
    close(deepinv.jacobian(model, X, chunk_size=2).flatten(2), jacobian)
    close(deepinv.jvp(model, X, v), (plain(X), (jacobian @ v.view(3, -1, 1))[..., 0]))
    close(
        deepinv.jvp(model, X, direction)[1],
        slope_by_differences(plain, direction, lambda: plain(X)),
        1e-6,
    )

    def penalty():
        return (ref.jacobian(plain, X, in_a_pair) @ v.view(3, -1, 1)).square().sum() / 3

    close(deepinv.jvp_penalty(plain, X, v, teacher=model), torch.zeros(()))
    found = gradients(deepinv.jvp_penalty(model, X, v), trainable(model).values())
    slope = sum((one * way).sum() for one, way in zip(found, direction.values(), strict=True))
    close(slope, slope_by_differences(plain, direction, penalty), 1e-6)


def test_kernels(models):
    model, plain = models
    kernel, vector = ref.ntk(plain, X, transform=in_a_pair), randn(3, 3, seed=2)
    close(deepinv.ntk(model, X, chunk_size=2), kernel)
    close(deepinv.ntk_vector_product(model, X, vector), torch.einsum("nmab,mb->na", kernel, vector))


def statistics_loss(model, x):
    """From the arguments of the normalising calls themselves."""
    calls = {}
    with mock.patch.object(F, "batch_norm", wraps=F.batch_norm) as seen:
        model(x)
    for call in seen.call_args_list:
        calls.setdefault(call.args[1:3], []).append(call.args[0])
    return sum(
        ref.divergence("kl", *ref.moments(*inputs)[1:], *target, 1e-5)
        for target, inputs in calls.items()
    )


def synthesis_copy(model):
    precision = Precision("fp64", torch.device("cpu"))
    twin = fastest_copy(model, X.shape[1:], precision)
    prepare_convolutions(twin, precision)
    return twin


@pytest.mark.parametrize("copied", [lambda model: model, synthesis_copy, faithful_copy])
def test_statistics(models, copied):
    model, plain, x = copied(models[0]), models[1], X.clone().requires_grad_()
    with deepinv.FeatureStatistics(model) as stats:
        output = model(x)
    losses = stats.loss() + output.sum(), statistics_loss(plain, x) + plain(x).sum()
    close(*losses)
    close(*(gradients(loss, [x]) for loss in losses))


def test_folding_and_converting(models):
    model, plain = models
    close(with_folded_batchnorm(synthesis_copy(model), randn(2, 2, 3, 3))(X), plain(X))
    close(deepinv.convert_sync_batchnorm(faithful_copy(model)).train()(X), plain.train()(X))


def test_a_copy_is_independent(models):
    model, plain = models
    twin = faithful_copy(model)
    for one in (twin, plain):
        one.float()
        for weight in one.parameters():
            nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))
    close(twin(X.float()), plain(X.float()), 1e-6)
