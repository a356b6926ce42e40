"""A layer with a ``forward`` of its own is measured where it normalises."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv import FeatureStatistics, Moments
from deepinv.torch_internals import has_hooks, in_function_mode
from tests import reference as ref
from tests.layers import reloaded
from tests.odd_models import Squashing
from tests.reference import close, gradients, randn, trained


def squashed(x):
    return 2 * x.tanh() + 1


class Functional(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            squashed(x), self.running_mean, self.running_var, training=self.training
        )


class Widening(nn.BatchNorm2d):
    """Takes half as many channels as it normalises, and has a second layer inside."""

    def __init__(self, channels):
        super().__init__(2 * channels)
        self.inner = nn.BatchNorm2d(2 * channels)

    def forward(self, x):
        return self.inner(super().forward(torch.cat((x, x.cos()), 1)))


class OwnSync(deepinv.SyncBatchNorm):
    def forward(self, x):
        return super().forward(squashed(x))


RUNS = {
    "plain": lambda model, x: model(x),
    "jvp": lambda model, x: deepinv.jvp(model, x, torch.ones_like(x))[0],
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("convert", [lambda layer: layer, deepinv.convert_sync_batchnorm])
@pytest.mark.parametrize("kind", [Squashing, Functional, Widening, OwnSync])
def test_the_moments_are_those_of_what_is_normalised(kind, convert, training, run):
    layer, x = convert(trained(kind(3))).train(training), randn(4, 3, 2, 2).requires_grad_()
    with FeatureStatistics(layer) as first, FeatureStatistics(layer) as second:
        output = RUNS[run](layer, x)
    expected = ref.moments(torch.cat((x, x.cos()), 1) if kind is Widening else squashed(x))
    close(first.moments()[""], expected)
    loss = second.moments()[""].var.sum() + 0 * output.sum()
    close(gradients(loss, [x]), gradients(expected[2].sum(), [x]))


def test_a_layer_norm_with_a_target():
    class ChannelNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(squashed(x).movedim(1, -1))

    layer, x = ChannelNorm(3).double(), randn(4, 3, 3)
    with FeatureStatistics(layer, targets={"": Moments(1, torch.zeros(3), torch.ones(3))}) as stats:
        layer(x)
    close(stats.moments()[""], ref.moments(squashed(x)))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_the_layer_leaves_no_mode_on(error):
    class Failing(nn.BatchNorm1d):
        def forward(self, x):
            raise error

    layer = trained(Failing(3))
    with pytest.raises(error), FeatureStatistics(layer):
        layer(randn(4, 3))
    assert not in_function_mode()


def test_closing_takes_every_hook_off_copies_too():
    layer, x = trained(Squashing(3)).eval(), randn(4, 3, 2, 2)
    with FeatureStatistics(layer) as stats:
        layer(x)
    copies = copy.deepcopy(layer), reloaded(layer)
    stats.close()
    for twin in copies:
        with FeatureStatistics(twin) as again:
            twin(x)
        close(again.moments()[""], ref.moments(squashed(x)))
        again.close()
    assert not any(map(has_hooks, (layer, *copies)))
