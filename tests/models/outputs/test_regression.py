"""The guess between logits and measured values, and the loss and fidelity of the latter."""

import pytest
import torch
from torch import nn

from deepinv.models.outputs.head import divergence
from deepinv.models.outputs.regression import Regression
from deepinv.models.sources.metadata import NetworkInfo
from tests import kinds, measuring
from tests.reference import close, randn


def wrapped(network, classes=None, **changes):
    info = NetworkInfo(network, (3, 16, 16), [0.5], [0.25], classes)
    return kinds.wrapped(network, info, **changes)


def reading(network, classes=None, **changes):
    kind = wrapped(network, classes, **changes).kind
    return f"{kind.name} or {kind.also.name}" if kind.also else kind.name


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("quarter", "classification"),
        ("side", "classification"),
        ("corners", "regression"),
        ("pixels", "regression"),
        ("edge", "regression"),
        ("age", "regression"),
        ("centred", "classification or regression"),
    ],
)
def test_a_trained_network_is_read_by_how_it_behaves(target, expected):
    assert reading(measuring.trained(target)) == expected


def test_low_logits_that_move_together_are_a_classifiers():
    """As after training each class against all others."""
    network = measuring.trained("quarter")
    network[-1].weight.data -= network[-1].weight.data.abs().mean(0)
    network[-1].bias.data -= 4
    assert reading(network) == "classification"


def test_random_weights_prove_nothing():
    network = measuring.untrained()
    network[-1].bias.data += 50
    assert reading(network) == "classification or regression"
    assert reading(measuring.untrained(1)) == "multilabel or regression"


def test_a_softmax_names_or_the_user_settle_it():
    network = measuring.trained("corners")
    assert reading(nn.Sequential(network, nn.LogSoftmax(1))) == "classification"
    assert reading(network, classes=list("abcd")) == "classification"
    assert reading(network, classes=list("abc")) == "regression"
    assert reading(network, output="classification") == "classification"


def test_a_sigmoid_may_bound_measured_values():
    labels, coordinates = measuring.trained("quarter"), measuring.trained("corners")
    labels[-1].bias.data -= 6
    assert reading(nn.Sequential(labels, nn.Sigmoid())) == "multilabel"
    assert reading(nn.Sequential(coordinates, nn.Sigmoid())) == "multilabel or regression"


def test_one_value_may_lack_its_axis():
    network, (images, _) = measuring.trained("age"), measuring.boxes(3)
    model = wrapped(nn.Sequential(network, nn.Flatten(0)))
    assert model.kind.name == "regression"
    close(model(images), network((images - 0.5) / 0.25))
    assert model.for_user()(images).shape == (3,)


def values_on_three_scales():
    return torch.tensor([5000, 0.02, -3]) + torch.tensor([100, 0.002, 1]) * randn(64, 3)


def test_each_value_costs_on_its_own_scale_and_an_offset_costs():
    kind, values = Regression(), values_on_three_scales()
    kind.adapt(values, None)
    for spreads in torch.eye(3) / 2:
        loss = kind.distillation_loss(values + spreads * values.std(0), values, 4.0)
        close(loss, torch.full_like(loss, 30 * 0.5**2 / 3))
    loss = kind.distillation_loss(values + 50 * values.std(0), values, 4.0)
    close(loss, torch.full_like(loss, 30 * 99))


def test_fidelity_is_the_error_over_the_spread_and_one_bad_value_shows():
    kind, values = Regression(), values_on_three_scales().repeat(1, 30)
    spread = values.std(0, correction=0)

    def fidelity(errors):
        return float(kind.fidelity(kind.agreement(values + errors * spread, values).sum(0)))

    assert fidelity(0.1) == pytest.approx(90)
    assert fidelity(torch.eye(90)[1]) == pytest.approx(50)
    assert fidelity(torch.nan) == 0


def test_an_unclear_output_is_trained_for_both_readings():
    outputs, logits = wrapped(measuring.trained("centred")).outputs, randn(5, 4)
    spread = outputs.kind.also.spread
    moved = logits + 0.1 * spread
    expected = divergence(moved, logits, 2.0) + 30 * 0.1**2
    close(outputs.loss((moved, {}), (logits, {}), 2.0), expected, 1e-5)
