"""FeatureStatistics in one process and on one thread."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import deepinv
from deepinv import FeatureStatistics, Moments
from tests import reference as ref
from tests.reference import close, gradients, network, randn, trained
from tests.threads import ThreadedParallel


def recorded(model, *batches, **options):
    stats = FeatureStatistics(model, **options)
    with stats:
        for x in batches:
            model(x)
    return stats


def check(model, *batches, kind="kl"):
    inputs = [x.requires_grad_() for x in batches]
    points = [*inputs, *model.parameters()]
    expected = ref.statistics_loss(model, *inputs, kind=kind)
    loss = recorded(model, *inputs, divergence=kind).loss()
    close(loss, expected)
    close(gradients(loss, points), gradients(expected, points))


@pytest.mark.parametrize("kind", ["kl", "l2"])
def test_moments_and_shares_of_the_loss(kind):
    model, x = network().eval(), randn(7, 2, 5, 4)
    moments, losses = ref.statistics(model, lambda f: f(x), kind)
    stats = recorded(model, x, divergence=kind)
    close(stats.moments(), moments)
    close(stats.layer_losses(), losses)
    assert not any(share.requires_grad for share in stats.layer_losses().values())
    check(model, x, kind=kind)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_layouts_and_passes(seed):
    draw = random.Random(seed)
    channels, space = draw.randint(1, 5), [draw.randint(1, 4) for _ in range(draw.randint(0, 3))]
    layer = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(space)](channels)
    sizes = [draw.randint(2, 5), *(draw.randint(0, 3) for _ in range(draw.randint(0, 2)))]
    batches = [randn(size, *space, channels, seed=i).movedim(-1, 1) for i, size in enumerate(sizes)]
    if draw.random() < 0.5:
        batches = [x.contiguous() for x in batches]
    check(trained(layer, seed).eval(), *batches, kind=draw.choice(["kl", "l2"]))


def test_a_layer_called_twice():
    layer = nn.BatchNorm1d(3)
    check(trained(nn.Sequential(layer, nn.Linear(3, 3), layer)).eval(), randn(5, 3))


def foreign_layer(name):
    if name == "SyncBatchNorm":
        return nn.SyncBatchNorm(3)
    module, _, kind = name.rpartition(".")
    return getattr(pytest.importorskip(module), kind)(3)


@pytest.mark.parametrize(
    "name",
    [
        "SyncBatchNorm",
        "deepinv.SyncBatchNorm",
        "timm.layers.norm_act.BatchNormAct2d",
        "timm.layers.norm_act.FrozenBatchNormAct2d",
        "torchvision.ops.FrozenBatchNorm2d",
        "transformers.models.detr.modeling_detr.DetrFrozenBatchNorm2d",
    ],
)
@pytest.mark.parametrize("width", [3, 4])
def test_kinds_of_layer_before_an_in_place_relu(name, width):
    layers = [nn.Conv2d(2, 3, 1), foreign_layer(name)]
    layers += [] if "Act" in name else [nn.ReLU(inplace=True)]
    check(trained(nn.Sequential(*layers, nn.BatchNorm2d(3))).eval(), randn(4, 2, width, width))


class Transposing(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Reshaping(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, self.num_features)).view_as(x)


@pytest.mark.parametrize("length", [3, 6])
@pytest.mark.parametrize("convert", [lambda layer: layer, deepinv.convert_sync_batchnorm])
def test_a_subclass_with_channels_last(length, convert):
    x = randn(4, length, 3)
    close(
        recorded(convert(trained(Transposing(3))), x).moments()[""], ref.moments(x.transpose(1, 2))
    )


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x.reshape(-1, self.num_features) - self.running_mean).view_as(x)


def test_an_axis_that_cannot_be_told_names_the_layer():
    x = randn(4, 3, 3)
    close(recorded(trained(Reshaping(3)), x).moments()[""], ref.moments(x.view(-1, 3)))
    with pytest.raises(ValueError, match=r"which axis .* '0' \(ByHand\)"):
        recorded(trained(nn.Sequential(ByHand(3))), x)


def test_input_given_by_keyword():
    class Masked(nn.BatchNorm1d):
        def forward(self, x, mask):
            return super().forward(x) * mask

    layer, x = trained(Masked(3)), randn(4, 3)
    with FeatureStatistics(layer) as stats:
        layer(mask=x > 0, x=x)
    close(stats.moments()[""], ref.moments(x))


def test_a_later_hook_that_changes_the_input():
    layer, x = trained(nn.BatchNorm1d(3)), randn(4, 3)
    stats = recorded(layer, x)
    layer.register_forward_pre_hook(lambda _, args: 5 * args[0])
    with stats:
        layer(x)
    close(stats.moments()[""], ref.moments(5 * x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", ["kl", "l2"])
@pytest.mark.parametrize(
    ("dtype", "spread", "tolerance"),
    [(torch.float32, 0.1, 2e-3), (torch.float16, 8, 2e-2), (torch.bfloat16, 8, 1e-2)],
)
def test_large_means_and_dead_channels(dtype, spread, tolerance, kind, layout):
    layer = nn.BatchNorm2d(4).eval()
    layer.running_mean.fill_(1000 + spread)
    layer.running_var.copy_(torch.tensor([spread**2 / 2] * 3 + [1e-45]))
    x = 1000 + spread * randn(8, 4, 48, 48)
    x[:, 2], x[:, 3] = 1000.3, layer.running_mean[3].item()
    x = x.to(dtype).contiguous(memory_format=layout).requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = ref.statistics_loss(ref.primitive(layer), wide, kind=kind)
    loss = recorded(layer, x, divergence=kind).loss()
    close(loss, expected, 2e-3)
    scale = 100  # as loss scaling does, to keep fp16 gradients above underflow
    actual, wanted = gradients(loss * scale, [x])[0], gradients(expected * scale, [wide])[0]
    assert ref.relative_error(actual, wanted) < tolerance


@pytest.mark.parametrize("kind", ["kl", "l2"])
def test_exactly_on_target(kind):
    layer = nn.BatchNorm1d(1).eval()
    layer.running_mean.fill_(2)
    x = torch.tensor([[1.0], [3.0]], requires_grad=True)
    loss = recorded(layer, x, divergence=kind).loss()
    assert loss == 0
    assert gradients(loss, [x])[0].tolist() == [[0], [0]]


@pytest.mark.parametrize("kind", ["kl", "l2"])
def test_nan_is_not_hidden(kind):
    assert recorded(network(), randn(2, 2, 3, 3) * torch.nan, divergence=kind).loss().isnan()


def test_second_and_forward_derivatives():
    model, x = network().eval(), randn(3, 2, 2, 2).requires_grad_()
    stats = FeatureStatistics(model)

    def loss(x):
        with stats:
            model(x)
        return stats.loss()

    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, x)
    close(torch.func.grad(loss)(x), gradients(loss(x), [x])[0])


def test_the_backward_pass_keeps_no_copy_of_an_activation():
    layer, x = trained(nn.BatchNorm2d(4)).eval(), randn(8, 4, 6, 6).requires_grad_()
    nodes, saved = [recorded(layer, x).loss().grad_fn], []
    while nodes:
        node = nodes.pop()
        saved += getattr(node, "saved_tensors", ())
        nodes += [child for child, _ in node.next_functions if child is not None]
    assert {one.data_ptr() for one in saved if one.numel() > 4} == {x.data_ptr()}


def test_weights_targets_and_a_callable():
    model, x = network().eval(), randn(5, 2, 3, 3).requires_grad_()
    target = Moments(9, randn(5), randn(5).square())
    stats = recorded(
        model,
        x,
        divergence=lambda seen, goal: (seen.mean - goal.mean).abs().sum() + seen.var @ goal.var,
        layer_weights={"1": 10},
        targets={"4": target},
    )
    moments = ref.statistics(model, lambda f: f(x))[0]
    (_, mean, var), (_, last_mean, last_var) = moments.values()
    first = (mean - model[1].running_mean).abs().sum() + var @ model[1].running_var
    expected = 10 * first + (last_mean - target.mean).abs().sum() + last_var @ target.var
    close(stats.loss(), expected)
    close(gradients(stats.loss(), [x]), gradients(expected, [x]))


def test_targets_stand_in_for_missing_running_statistics():
    layer, x = nn.BatchNorm1d(3, track_running_stats=False).double(), randn(6, 3)
    close(recorded(layer, x, targets={"": Moments(*ref.moments(x))}).loss().item(), 0.0, 1e-7)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "no BatchNorm layer.*Use a model"),
        (nn.InstanceNorm1d(2, track_running_stats=True), {}, "no BatchNorm layer"),
        (nn.BatchNorm1d(2, track_running_stats=False), {}, "no running statistics.*targets"),
        (network(), {"scope": "local"}, "scope must be"),
        (network(), {"divergence": "l1"}, "divergence must be"),
        (network(), {"layer_weights": {"module.1": 2}}, r"unknown layers \['module.1'\]"),
        (network(), {"layer_weights": {"1": torch.nan}}, "must be finite"),
        (network(), {"targets": {"9": Moments(1, randn(4), randn(4))}}, "unknown layers"),
        (network(), {"targets": {"1": Moments(1, randn(1), randn(1))}}, "has 4 channels"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(ValueError, match=message):
        FeatureStatistics(model, **options)


def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="TorchScript"):
        FeatureStatistics(torch.jit.trace(network().eval(), randn(2, 2, 3, 3)))


def test_untrained_statistics_warn():
    with pytest.warns(UserWarning, match="still 0 and 1"):
        recorded(nn.BatchNorm1d(2), torch.randn(4, 2))


def test_reading_without_a_pass():
    stats = FeatureStatistics(network())
    with pytest.raises(RuntimeError, match="no recording"):
        stats.loss()
    with stats, pytest.raises(RuntimeError, match="no BatchNorm layer ran"):
        stats.loss()


def test_names_lose_wrappers_but_not_a_layer_called_module():
    inner = nn.Sequential()
    inner.add_module("module", trained(nn.BatchNorm1d(2)))
    model = torch.compile(ThreadedParallel(inner, 1), backend="eager")
    assert list(recorded(model, randn(3, 2)).moments()) == ["module"]


def test_import_is_light():
    heavy = "{'hydra', 'wandb', 'timm', 'torch._dynamo'}"
    code = f"import sys, deepinv; print({heavy} & set(sys.modules))"
    root = deepinv.__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"
