"""Drawn images as a start, and what their refinement can and cannot get from a model."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv import FeatureStatistics
from deepinv.errors import UserError
from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.synthesis import pixels
from tests import kinds
from tests.commands import cpu_context, drawn_set

FED = {**kinds.FED, "progress": False}
UNREFINED = drawn_images((3, 8, 12), RngKey(0).at("own"), slice(0, 8))


def refined(network):
    model = kinds.wrapped(network)
    return model, drawn_set(model, 8, cpu_context(), "own").images / 255


def test_refined_images_are_nearer_the_statistics():
    model, images = refined(kinds.build())

    def gap(x):
        with FeatureStatistics(model) as stats:
            model(x)
        return stats.loss()

    assert gap(images) < gap(UNREFINED)


def test_without_statistics_they_are_steered_to_each_class(monkeypatch):
    monkeypatch.setattr(pixels, "_FINAL_SHIFT", 0)  # an untrained transformer would lose them
    model, images = refined(kinds.transformer())
    labels = RngKey(0).at("own", "classes").permutation(4).repeat(2)
    chances = (model(x).softmax(1)[range(8), labels].mean() for x in (images, UNREFINED))
    assert next(chances) > next(chances) + 0.2


def failing(error):
    """A layer whose backward pass raises ``error``."""

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, grad):
            raise error

    class Layer(nn.Module):
        def forward(self, x):
            return Function.apply(x)

    return Layer()


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access", "cuDNN error: 8"])
def test_an_error_in_the_backward_pass_is_not_swallowed(text):
    model = nn.Sequential(failing(RuntimeError(text)), kinds.build())
    with pytest.raises((UserError, RuntimeError), match=text):
        deepinv.calibrate(model, 4, synthesis="drawn", **FED)


NO_DERIVATIVE = RuntimeError("derivative for aten::mystery is not implemented")


def test_a_missing_derivative_leaves_them_unrefined_and_the_plan_says_so(capsys):
    model = nn.Sequential(failing(NO_DERIVATIVE), kinds.build())
    result = deepinv.calibrate(model, 4, **kinds.FED)
    assert result.summary["image_source"] == "drawn shapes and strokes"
    assert "no gradient, because derivative for aten::mystery" in capsys.readouterr().err
    with pytest.raises(UserError, match="no gradient, because derivative for aten::mystery"):
        deepinv.invert(model, 4, **FED)


def test_the_statistics_still_count_if_only_the_output_has_no_derivative(capsys):
    model = nn.Sequential(kinds.build(), failing(NO_DERIVATIVE))
    images, _ = deepinv.invert(model, 4, **kinds.FED, steps=3, flip=False)
    assert "Only its statistics count" in capsys.readouterr().err
    expected, _ = deepinv.invert(model[0], 4, **FED, steps=3, flip=False, terms={"class": 0})
    assert torch.allclose(images, expected, atol=1e-5)
