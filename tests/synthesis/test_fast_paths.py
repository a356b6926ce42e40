"""Each fast path against float64 primitives, and its fallback where it does not fit."""

import random
import shutil

import pytest
import torch
from torch import nn

import deepinv
from deepinv import FeatureStatistics
from deepinv.synthesis.compiled import CompiledTeacher
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.teacher import frozen_copy
from tests import reference as ref
from tests.commands import cpu_context, synthesis_of
from tests.layers import Wired, both_losses, expected_loss, frozen
from tests.reference import close, gradients, network, randn, relative_error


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


def compiled_step(model, x):
    stats = FeatureStatistics(model)
    teacher = CompiledTeacher(model, stats, cuda_graphs=False)
    with stats:
        output = teacher(x)
    loss = stats.loss() + output.square().sum()
    expected = expected_loss(ref.primitive(model), x)
    close(loss, expected)
    close(gradients(loss, [x]), gradients(expected, [x]))
    return teacher


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="torch.compile needs a C++ compiler")
def test_the_compiled_teacher():
    model = frozen(network())
    model[0].stride = (2, 2)
    prepare_convolutions(model, cpu_context("fp64").precision)
    assert not compiled_step(model, randn(3, 2, 5, 5).requires_grad_()).failed


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="torch.compile needs a C++ compiler")
def test_a_compiled_teacher_draws_as_the_plain_one():
    model = frozen(ref.trained(Wired(lambda m, x: m.norm(x + torch.randn_like(x)))))
    stats, x, outputs = FeatureStatistics(model), randn(3, 2, 4, 4).requires_grad_(), []
    for teacher in (model, compiled := CompiledTeacher(model, stats, cuda_graphs=False)):
        torch.manual_seed(0)
        with stats:
            outputs.append(teacher(x))
    assert not compiled.failed
    close(*outputs)


def test_a_teacher_that_cannot_be_compiled(capsys):
    model = Wired(lambda m, x: m.norm(m.conv(x if x.sum() > 0 else -x)))
    assert compiled_step(frozen(ref.trained(model)), randn(3, 2, 4, 4).requires_grad_()).failed
    assert "torch.compile failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "compiles"),
    [("task.images=64000", False), ("compile=auto", False), ("compile=true", True)],
)
def test_a_job_compiles_only_when_it_is_asked_to(override, compiles):
    teacher = synthesis_of(cpu_context(), "task=invert", override).optimizer.loss.teacher
    assert isinstance(teacher, CompiledTeacher) == compiles
