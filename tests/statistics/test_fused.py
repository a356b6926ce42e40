"""The moments that share a node with a frozen BatchNorm."""

import copy
import random

import pytest
import torch
from torch import nn

from deepinv import FeatureStatistics
from deepinv.modules.outputs import graph_of
from tests import reference as ref
from tests.layers import both_losses, expected_loss, frozen
from tests.reference import close, gradients, network, randn, relative_error


def is_fused(output):
    return any("_Fused" in node.name() for node in graph_of(output))


@pytest.mark.parametrize("seed", range(12))
def test_the_fused_layer_to_second_order(seed):
    draw = random.Random(seed)
    shape = [draw.randint(2, 5), 3, *(draw.randint(1, 4) for _ in range(draw.randint(0, 3)))]
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    model = nn.Sequential(nn.Tanh(), kind(3, affine=seed % 3 > 0), nn.ReLU(True), kind(3))
    model, x = frozen(ref.trained(model, seed)), randn(*shape, seed=seed).requires_grad_()
    (output, ours), theirs = both_losses(model, x), expected_loss(model, x)
    assert is_fused(output)
    close(ours, theirs)
    close(*(torch.autograd.grad(loss, x, retain_graph=True) for loss in (ours, theirs)))
    slopes = [torch.autograd.grad(loss, x, create_graph=True)[0] for loss in (ours, theirs)]
    close(*(gradients(slope.square().sum(), [x]) for slope in slopes), 1e-7)


def test_the_fused_layer_of_timm():
    layers = pytest.importorskip("timm.layers")
    model, x = frozen(network(norm=layers.BatchNormAct2d)), randn(4, 2, 3, 3).requires_grad_()
    output, loss = both_losses(model, x)
    assert is_fused(output)
    close(gradients(loss, [x]), gradients(expected_loss(model, x), [x]))


@pytest.mark.parametrize("change", ["hook", "forward", "trainable", "train"])
def test_other_layers_are_not_fused(change):
    model, x = frozen(network()), randn(4, 2, 3, 3).requires_grad_()
    for layer in (model[1], model[4]):
        if change == "hook":
            layer.register_forward_hook(lambda _, args, output: output + args[0])
        elif change == "forward":
            layer.forward = lambda x, layer=layer: nn.BatchNorm2d.forward(layer, 2 * x)
        else:
            layer.train(change == "train").requires_grad_(change == "trainable")
    expected = copy.deepcopy(model)
    if change == "forward":
        expected = frozen(network())
        for layer in (expected[1], expected[4]):
            layer.register_forward_pre_hook(lambda _, args: 2 * args[0])
    with FeatureStatistics(model) as stats:
        output = model(x)
    assert not is_fused(output)
    close(gradients(stats.loss(), [x]), gradients(ref.statistics_loss(expected, x), [x]))
    close(output, expected(x))


def test_one_channel_far_from_zero_among_others():
    model = frozen(ref.trained(nn.Sequential(nn.BatchNorm2d(3))))
    model[0].running_mean[1], model[0].running_var[1] = 1000, 0.02
    x = (randn(8, 3, 9, 9) * torch.tensor([1, 0.1, 1]).view(3, 1, 1)).float()
    x[:, 1] += 1000
    x.requires_grad_()
    (expected,) = gradients(ref.statistics_loss(model, x.double()), [x])
    with FeatureStatistics(model.float()) as stats:
        assert is_fused(model(x.clone()))
    assert relative_error(gradients(stats.loss(), [x])[0], expected) < 1e-3


def test_batched_gradients_through_the_fused_layer():
    model, x = frozen(network()), randn(2, 2, 3, 3).requires_grad_()
    outputs, rows = (both_losses(model, x)[0], model(x)), randn(4, 2, 3)
    close(*(torch.autograd.grad(y, x, rows, is_grads_batched=True) for y in outputs))
