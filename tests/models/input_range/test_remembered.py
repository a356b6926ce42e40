import pytest
import torch
from torch import nn

from deepinv.models.input_range.inside import ModuleInside
from deepinv.models.input_range.remembered import NoClosedForm, remembered_inputs
from deepinv.models.onnx.network import OnnxNetwork
from tests.reference import trained
from tests.remembering import SIZE, onnx_file, photographs, remembering, small


class Normalise(nn.Module):
    def forward(self, x):
        return x.sub_(0.4).div_(0.2).flip(1)


STEMS = {
    "bias, padding and stride": lambda: small(),
    "large kernel": lambda: small(nn.Conv2d(3, 16, 7, 2, 3, bias=False)),
    "normalises inside": lambda: small(nn.Sequential(Normalise(), nn.Conv2d(3, 16, 3))),
    "on the input": lambda: small(nn.Identity(), filters=3),
    "space to depth": lambda: small(nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 16, 3))),
    "depthwise": lambda: small(nn.Conv2d(3, 6, 3, padding=1, groups=3), filters=6),
}


def inputs():
    return 2 * photographs() + torch.tensor([-1.0, -0.7, -0.4]).view(3, 1, 1)


@torch.no_grad()
def read(network, size=SIZE):
    is_file = isinstance(network, OnnxNetwork)
    inside = network.inside_file() if is_file else ModuleInside(network.eval(), torch.clone)
    return remembered_inputs(inside, size, torch.zeros(size[0]), torch.ones(size[0]))


def assert_describes(remembered, x):
    assert remembered.mean.tolist() == pytest.approx(x.mean((0, 2, 3)).tolist(), abs=0.03)
    spread = float(x.var((0, 2, 3)).mean().sqrt())
    assert remembered.spread == pytest.approx(spread, rel=0.12)


@pytest.mark.parametrize("stem", STEMS)
def test_it_finds_the_mean_and_spread_of_the_training_inputs(stem):
    assert_describes(read(remembering(STEMS[stem](), inputs())), inputs())


def test_one_channel():
    grey = inputs()[:, :1]
    assert_describes(read(remembering(small(nn.Conv2d(1, 16, 3)), grey), (1, 28, 28)), grey)


def test_a_file_remembers_the_same(tmp_path):
    path = onnx_file(remembering(small(), inputs()), tmp_path / "net.onnx", is_folded=False)
    assert_describes(read(OnnxNetwork(path)), inputs())


def test_two_filters_leave_three_means_open():
    remembered = read(remembering(small(filters=2), inputs()))
    assert ((remembered.mean - inputs().mean((0, 2, 3))).abs() < remembered.mean_error).all()
    assert remembered.least_spread < inputs().std()


def test_statistics_that_no_images_explain_say_nothing():
    shuffled = remembering(small(), inputs())
    shuffled[1].running_mean.normal_()
    assert read(shuffled) is None
    assert read(small()) is None
    assert read(trained(small(filters=2)).float()) is None


def test_an_activation_before_the_first_batchnorm_has_no_closed_form():
    with pytest.raises(NoClosedForm):
        read(remembering(small(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU())), inputs()))
