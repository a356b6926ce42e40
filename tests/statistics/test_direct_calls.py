"""Layers that are run as ``layer.forward(x)``, which skips their hooks."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv import FeatureStatistics, Moments
from deepinv.synthesis.compiled import CompiledTeacher
from tests import reference as ref
from tests.layers import Frozen, Wired, frozen
from tests.odd_models import Squashing
from tests.reference import close, gradients, network, randn, trained
from tests.threads import ThreadedParallel


class Direct(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer.forward(x)
        return x


RUNS = {
    "plain": lambda model, x: model(x),
    "frozen": lambda model, x: frozen(model)(x),
    "replicas": lambda model, x: ThreadedParallel(model.eval(), 2)(x),
    "jvp": lambda model, x: deepinv.jvp(model, x, x.cos())[0],
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d, nn.SyncBatchNorm, deepinv.SyncBatchNorm, Frozen, Squashing]
)
def test_a_direct_call_counts_as_a_plain_one(norm, run):
    results, forward = [], norm.forward
    for kind in (nn.Sequential, Direct):
        model, x = kind(*network(norm=norm)), randn(4, 2, 4, 4).requires_grad_()
        with FeatureStatistics(model) as stats:
            output = RUNS[run](model, x)
        results.append((stats.moments(), output, gradients(stats.loss() + output.sum(), [x])))
    close(*results)
    assert {name: one.count for name, one in stats.moments().items()} == {"1": 64, "4": 64}
    assert norm.forward is forward and "forward" not in vars(nn.BatchNorm2d)


def test_both_ways_pool_and_the_users_own_hooks_stay_out():
    layer, x, calls = trained(nn.BatchNorm1d(3)).eval(), randn(6, 3), []
    layer.register_forward_hook(lambda *_: calls.append(0))
    with FeatureStatistics(layer) as stats:
        layer(x[:2]), layer.forward(input=x[2:])
    close(stats.moments()[""], ref.moments(x))
    assert len(calls) == 1


def test_a_layer_norm_with_a_target():
    layer, x = nn.LayerNorm(3).double(), randn(4, 3, 3)
    with FeatureStatistics(layer, targets={"": Moments(1, torch.zeros(3), torch.ones(3))}) as stats:
        layer.forward(x)
    close(stats.moments()[""], ref.moments(x.mT))


@pytest.mark.slow
def test_a_compiled_teacher(monkeypatch):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: stock(f, fullgraph=True, backend="eager"))
    model, x = frozen(Direct(*network())), randn(4, 2, 3, 3).requires_grad_()
    with FeatureStatistics(model) as stats:
        (teacher := CompiledTeacher(model, stats, cuda_graphs=False))(x)
    assert not teacher.failed
    close(stats.loss(), ref.statistics_loss(network().eval(), x))


class Borrowing(Wired):
    def forward(self, x):
        return F.batch_norm(x, self.norm.running_mean, self.norm.running_var)


def test_a_layer_that_runs_out_of_sight_is_named_and_an_unused_one_is_not():
    holding, x = Wired(lambda m, x: m.run(x)), randn(4, 2, 3, 3)
    holding.run = holding.norm.forward
    named = partial(pytest.warns, UserWarning, match="'norm' is not measured")
    for model in (Borrowing(None), holding):
        with named(), FeatureStatistics(trained(model)):
            model(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with FeatureStatistics(model := trained(Wired(lambda m, x: x))):
            model(x)


def run_directly(layer, x):
    return layer.forward(x)


class Runner:
    def run(self, layer, x):
        return run_directly(layer, x)


class Delegating(Wired):
    def forward(self, x):
        return self.wiring.run(self.norm, self.conv(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Wired(lambda m, x: m.norm.forward(m.conv(x))),
        lambda: Wired(lambda m, x: run_directly(m.norm, m.conv(x))),
        lambda: Wired(partial(lambda name, m, x: getattr(m.norm, name)(m.conv(x)), "forward")),
        lambda: Delegating(Runner()),
    ],
)
def test_a_direct_call_in_code_that_the_model_reaches(build):
    model, x = trained(build()).eval(), randn(4, 2, 3, 3)
    with FeatureStatistics(model) as stats:
        model(x)
    close(stats.moments()["norm"], ref.moments(model.conv(x)))


def test_no_class_changes_for_a_model_that_does_not_need_it():
    model = trained(nn.Sequential(network(), Wired(lambda m, x: m.norm(x))))
    classes = {kind: dict(vars(kind)) for kind in (nn.BatchNorm2d, nn.Module)}
    stats = FeatureStatistics(model, per_sample=True)
    with stats:
        assert classes == {kind: dict(vars(kind)) for kind in classes}
    model[0] = Direct(*model[0])
    with stats:
        model[0](randn(4, 2, 3, 3))
    assert set(stats.moments()) == {"0.1", "0.4"}
