"""Each fast path against float64 primitives, and its fallback where it does not fit."""

import copy
import random
import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import deepinv
from deepinv import FeatureStatistics
from deepinv.derivatives.mode import graph_of
from deepinv.models import fashion
from deepinv.runtime.folding import with_folded_batchnorm
from deepinv.runtime.precision import Precision
from deepinv.statistics.batches import BatchStatistics
from deepinv.synthesis.compiled import Compiled
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.schedule import Tick
from deepinv.synthesis.teacher import frozen_copy
from deepinv.tasks import recipes
from tests import reference as ref
from tests.jobs import composed, cpu_context
from tests.reference import close, gradients, network, randn, relative_error


def frozen(model):
    return model.eval().requires_grad_(False)


def is_fused(output):
    return any("_Fused" in node.name() for node in graph_of(output))


def both_losses(model, x):
    with FeatureStatistics(model) as stats:
        output = model(x)
    return output, stats.loss() + output.square().sum()


def expected_loss(model, x):
    return ref.statistics_loss(model, x) + model(x).square().sum()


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


@pytest.mark.parametrize("seed", range(20))
def test_the_stem_gives_the_stock_gradient(seed):
    draw = random.Random(seed)
    kernel, padding = ([draw.randint(low, low + 5) for _ in "hw"] for low in (1, 0))
    stock = nn.Conv2d(draw.randint(1, 4), 5, kernel, draw.randint(2, 4), padding, bias=seed % 2)
    precision = cpu_context("fp64").precision
    ours = frozen_copy(stock.double(), precision, channels_last=seed > 9)
    prepare_convolutions(ours, precision)
    assert ours.is_stem and type(stock) is nn.Conv2d
    x = randn(2, stock.in_channels, draw.randint(6, 13), draw.randint(6, 13)).requires_grad_()
    close(ours(x), stock(x))
    close(*(gradients(layer(x).sin().sum(), [x]) for layer in (ours, stock)))
    close(*(deepinv.jvp(layer, x, x.cos()) for layer in (ours, stock)))


def test_a_stem_whose_padding_is_a_word():
    stock, precision = nn.Conv2d(3, 4, 3, 2, "valid").double(), cpu_context("fp64").precision
    prepare_convolutions(ours := frozen_copy(stock, precision), precision)
    x = randn(2, 3, 8, 8).requires_grad_()
    close(*(gradients(layer(x).sin().sum(), [x]) for layer in (ours, stock)))


def test_batched_gradients_through_the_fused_layer():
    model, x = frozen(network()), randn(2, 2, 3, 3).requires_grad_()
    outputs, rows = (both_losses(model, x)[0], model(x)), randn(4, 2, 3)
    close(*(torch.autograd.grad(y, x, rows, is_grads_batched=True) for y in outputs))


def test_one_sample_whose_gradient_has_odd_strides():
    x, rows = randn(1, 4, 1, 5).requires_grad_(), randn(5, 4, 1, 1, seed=1).transpose(0, 3)
    layer = ref.trained(deepinv.SyncBatchNorm(4))
    close(*(torch.autograd.grad(one(x), x, rows) for one in (layer, ref.primitive(layer))))


def test_the_prepared_teacher_in_bf16():
    model = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.BatchNorm2d(2), *network())
    model, precision = frozen(ref.trained(model)), cpu_context("bf16").precision
    ours, x = frozen_copy(model, precision, channels_last=True), randn(8, 3, 16, 16).float()
    prepare_convolutions(ours, precision)
    close(ours(x), model(x.double()), 1e-5)  # outside autocast, it has its full weights
    x.requires_grad_()
    with precision.autocast():
        output, loss = both_losses(ours, x)
    assert output.dtype == torch.bfloat16
    (expected,) = gradients(expected_loss(model, x.double()), [x])
    assert relative_error(gradients(loss, [x])[0], expected) < 0.05


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), wiring

    def forward(self, x):
        return self.wiring(self, x).flatten(1)


WIRINGS = {
    "plain": lambda m, x: m.norm(m.conv(x)),
    "read twice": lambda m, x: m.norm(y := m.conv(x)) + y,
    "read without a gradient": lambda m, x: m.norm(y := m.conv(x)) + y.detach(),
    "written in place": lambda m, x: m.norm(m.conv(x).relu_()),
    "shared convolution": lambda m, x: m.norm(m.conv(m.conv(x))),
    "shared norm": lambda m, x: m.norm(m.conv(m.norm(x))),
    "weights read": lambda m, x: m.norm(m.conv(x)) + F.conv2d(x, m.conv.weight),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_folding_keeps_the_function(name):
    model, x = frozen(ref.trained(Wired(WIRINGS[name]))), randn(3, 2, 4, 4).requires_grad_()
    before = copy.deepcopy(model.state_dict())
    folded = with_folded_batchnorm(model, randn(2, 2, 4, 4, seed=1))
    assert isinstance(folded.norm, nn.Identity) == (name == "plain")
    close(folded(x), model(x))
    close(*(gradients(one(x).square().sum(), [x]) for one in (folded, model)))
    close(model.state_dict(), before, 0)


def compiled_step(model, x):
    stats = BatchStatistics(model)
    teacher = Compiled(model, stats, cuda_graphs=False)
    with stats:
        output = teacher(x)
    loss = stats.loss() + output.square().sum()
    expected = expected_loss(ref.primitive(model), x)
    close(loss, expected)
    close(gradients(loss, [x]), gradients(expected, [x]))
    return teacher


@pytest.mark.skipif(shutil.which("g++") is None, reason="torch.compile needs a C++ compiler")
def test_the_compiled_teacher():
    model = frozen(network())
    model[0].stride = (2, 2)
    prepare_convolutions(model, cpu_context("fp64").precision)
    assert not compiled_step(model, randn(3, 2, 5, 5).requires_grad_()).failed


@pytest.mark.skipif(shutil.which("g++") is None, reason="torch.compile needs a C++ compiler")
def test_a_compiled_teacher_draws_as_the_plain_one():
    model = frozen(ref.trained(Wired(lambda m, x: m.norm(x + torch.randn_like(x)))))
    stats, x, outputs = BatchStatistics(model), randn(3, 2, 4, 4).requires_grad_(), []
    for teacher in (model, compiled := Compiled(model, stats, cuda_graphs=False)):
        torch.manual_seed(0)
        with stats:
            outputs.append(teacher(x))
    assert not compiled.failed
    close(*outputs)


def test_a_teacher_that_cannot_be_compiled(capsys):
    model = Wired(lambda m, x: m.norm(m.conv(x if x.sum() > 0 else -x)))
    assert compiled_step(frozen(ref.trained(model)), randn(3, 2, 4, 4).requires_grad_()).failed
    assert "torch.compile failed" in capsys.readouterr().err


def synthesis_of(context, *overrides):
    config = composed(*overrides)
    model, options = fashion.build("teacher").eval(), (config.synthesis, config.statistics)
    return recipes.build_synthesis(
        context.place(model), config.task, *options, context, targets={}, compile=config.compile
    )


@pytest.mark.parametrize(
    ("override", "compiles"),
    [("seed=0", False), ("task.images=6400", True), ("compile=true", True)],
)
def test_only_long_jobs_compile_by_themselves(override, compiles):
    teacher = synthesis_of(cpu_context(), "task=invert", override).objective.teacher
    assert isinstance(teacher, Compiled) == compiles


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.batch_norm_update_stats.default:  # it has no meta kernel
            return args[1].clone(), args[2].clone()
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        if func is torch.ops.aten._to_copy.default and args[0].device != result.device:
            assert kwargs.get("non_blocking"), "a copy to the device waits for it"
        return result


class OnMeta(Precision):
    def autocast(self):
        return torch.autocast("cpu", enabled=False)


@pytest.mark.parametrize("source", ["pixels", "plain_pixels", "generator"])
def test_a_step_reads_no_value_back_from_its_device(source, monkeypatch):
    """Tensors on the meta device have no values, so reading one raises."""
    context, meta = cpu_context(), torch.device("meta")
    context = replace(context, world=replace(context.world, device=meta))
    context = replace(context, precision=OnMeta("fp32", meta))
    monkeypatch.setattr(FeatureStatistics, "_warn_if_untrained", lambda *_: None)
    synthesis = synthesis_of(context, "task=invert", f"synthesis={source}")
    synthesis.begin(0, 32)
    with NoWaiting():
        losses = synthesis.step(0, torch.arange(32) % 10, Tick(0, 9, range(9), (28, 28)))
    assert losses["statistics"].is_meta


def relu_network(inplace):
    layers = list(network())
    layers[2], layers[5] = nn.ReLU(inplace), nn.Tanh()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("inner", [None, "input", "weights"])
def test_the_forward_shortcuts_with_a_backward_pass_inside(inplace, inner):
    def transform(f, x):
        if inner is None:
            return f(x)
        points = [x] if inner == "input" else [f[0].weight, f[3].weight]
        found = torch.autograd.grad(f(x).sin().sum(), points, create_graph=True)
        return torch.cat([one.flatten() for one in found])

    model, x = relu_network(inplace), randn(4, 2, 3, 3).requires_grad_()
    plain = ref.primitive(relu_network(False))
    ours = deepinv.jvp(model, x, x.detach().cos(), transform=transform)
    theirs = ref.jvp(plain, x, x.detach().cos(), transform)
    close(ours, theirs)
    close(
        gradients(ours[1].square().sum(), [x, *model.parameters()]),
        gradients(theirs[1].square().sum(), [x, *plain.parameters()]),
    )


def test_the_second_derivative_of_a_penalty():
    model, x = relu_network(True), randn(4, 2, 3, 3)
    plain = ref.primitive(relu_network(False))
    results = []
    for net, penalty in ((model, deepinv.jvp_penalty), (plain, ref.penalty)):
        (slope,) = torch.autograd.grad(penalty(net, x, x.cos()), net[0].weight, create_graph=True)
        results.append(gradients(slope.square().sum(), net.parameters()))
    close(*results)
