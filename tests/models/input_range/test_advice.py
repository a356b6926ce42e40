import pytest
import torch
from torch import nn

from deepinv.models import fashion
from deepinv.models.input_range.advice import advice_on
from deepinv.models.input_range.conventions import MINUS_ONE_TO_ONE, ZERO_TO_ONE, Convention
from deepinv.models.input_range.memory import Memory
from deepinv.models.input_range.objections import objection_to
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.sources.metadata import NetworkInfo
from tests.commands import cpu_context
from tests.kinds import wrapped
from tests.remembering import (
    CONVENTIONS,
    SIZE,
    clothes,
    fitted,
    onnx_file,
    photographs,
    remembering,
    small,
)


def scans():
    """A grey disc on black."""
    line = torch.linspace(-1, 1, 28)
    return (line[:, None] ** 2 + line**2 < 0.7) * (0.3 + 0.4 * photographs()[:, :1])


UNUSUAL_IMAGES = {
    "clothes": lambda: clothes()[0][:64],
    "digits": lambda: (clothes()[0][:64] > 0.7).float(),
    "documents": lambda: (torch.rand(64, 1, 28, 28) > 0.08).float(),
    "scans": scans,
    "dark": lambda: 0.03 + 0.08 * photographs(),
    "flat": lambda: 0.5 + 0.1 * photographs(),
    "noise": lambda: torch.rand(64, *SIZE),
}


def objection(network, convention, size=SIZE):
    info = NetworkInfo(network, size, convention.mean, convention.std, scale=convention.scale)
    model = wrapped(network, info, output="classification")
    return objection_to(model, Memory.of(model, cpu_context()), cpu_context())


def stopped(network):
    """The names of the conventions under which a job on ``network`` stops."""
    objections = {name: objection(network, given) for name, given in CONVENTIONS.items()}
    return {name for name, found in objections.items() if found and found.is_decisive}


def advice(network, size=SIZE):
    memory = Memory.of_network(network, size, ZERO_TO_ONE, cpu_context())
    return advice_on(memory.inputs, is_bgr=False)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("0 to 1", {"ImageNet", "0 to 255"}),
        ("-1 to 1", {"0 to 1", "0 to 255"}),
        ("ImageNet", {"0 to 1", "-1 to 1", "0 to 255"}),
        ("0 to 255", {"0 to 1", "-1 to 1", "ImageNet"}),
    ],
)
def test_a_model_of_photographs_tells_its_convention(right, wrong):
    network = remembering(small(), CONVENTIONS[right].normalise(photographs()))
    assert advice(network).convention == CONVENTIONS[right]
    assert stopped(network) == wrong
    assert CONVENTIONS[right].text in objection(network, CONVENTIONS[min(wrong)]).text


@pytest.mark.parametrize("images", UNUSUAL_IMAGES)
def test_other_images_go_on_with_their_right_values_and_get_no_wrong_ones(images):
    for convention in CONVENTIONS.values():
        network = remembering(
            small(), convention.normalise(UNUSUAL_IMAGES[images]().expand(64, *SIZE))
        )
        assert objection(network, convention) is None
        assert advice(network).convention in (None, convention)


@pytest.mark.parametrize("steps", [1, 20])
def test_statistics_that_have_not_converged_stop_nothing(steps):
    images, labels = clothes()
    for convention in CONVENTIONS.values():
        for network in (small(), small(filters=2), small(nn.Identity(), filters=3)):
            fitted(network, convention.normalise(images), labels, steps)
            network[1].num_batches_tracked.zero_()  # as after loading a checkpoint
            assert objection(network, convention) is None


def test_a_model_that_was_standardised_by_its_own_data():
    network, size = fashion.teacher(), (1, 28, 28)
    assert objection(network, Convention(fashion.MEAN, fashion.STD), size) is None
    assert "standardised" in objection(network, MINUS_ONE_TO_ONE, size).text
    assert advice(network, size).convention is None


def test_a_wide_range_is_only_noted_since_the_images_may_have_been_flat():
    network = remembering(small(), photographs())
    noted = objection(network, MINUS_ONE_TO_ONE)
    assert CONVENTIONS["0 to 1"].text in noted.text and not noted.is_decisive


def test_a_somewhat_narrow_range_is_only_noted_if_no_other_fits_photographs():
    """PaddleOCR's detector learned on ImageNet's values, and is deployed from -1 to 1."""
    network = remembering(small(), 6.5 * (photographs() - 0.5))
    assert not objection(network, MINUS_ONE_TO_ONE).is_decisive


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("-1 to 1", {"0 to 255"}), ("0 to 255", {"0 to 1", "-1 to 1", "ImageNet"})],
)
def test_a_folded_file_is_stopped_at_a_factor_of_255(right, wrong, tmp_path):
    images, labels = clothes()
    network = fitted(small(), CONVENTIONS[right].normalise(images), labels, 80)
    assert stopped(OnnxNetwork(onnx_file(network, tmp_path / "net.onnx", is_folded=True))) == wrong


@pytest.mark.parametrize("activation", ["relu", "tanh", "group norm", "batch norm"])
def test_a_model_that_learned_on_bytes_without_statistics_goes_on(activation):
    def after_layer():
        return {
            "relu": nn.ReLU(),
            "tanh": nn.Tanh(),
            "group norm": nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()),
            "batch norm": nn.Sequential(nn.ReLU(), nn.BatchNorm2d(8)),
        }[activation]

    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2), after_layer(), nn.Conv2d(8, 8, 3, 2), after_layer()),
        *(nn.Flatten(), nn.Linear(288, 10)),
    )
    images, labels = clothes()
    assert objection(fitted(network, 255 * images, labels, 80), CONVENTIONS["0 to 255"]) is None


def test_statistics_that_explain_nothing_leave_the_check_of_the_weights():
    network, size = fashion.teacher(), (1, 28, 28)
    layers = list(network.modules())
    conv = next(layer for layer in layers if isinstance(layer, nn.Conv2d))
    norm = next(layer for layer in layers if isinstance(layer, nn.BatchNorm2d))
    deviation = (norm.running_var + norm.eps).sqrt()  # fold the statistics, and keep the layer
    conv.weight = nn.Parameter(conv.weight / deviation.view(-1, 1, 1, 1))
    conv.bias = nn.Parameter(-norm.running_mean / deviation)
    norm.reset_running_stats()
    assert objection(network, Convention(fashion.MEAN, fashion.STD), size) is None
    assert objection(network, CONVENTIONS["0 to 255"], size).is_decisive


def failing_on_one_image(error):
    def check(_, inputs):
        if len(inputs[0]) == 1:
            raise error

    network = remembering(small(), photographs())
    network.register_forward_pre_hook(check)
    return network


def test_a_network_that_fails_on_a_trial_input_is_noted_as_unchecked():
    noted = objection(failing_on_one_image(ValueError("needs a pair")), ZERO_TO_ONE)
    assert "could not be checked" in noted.text and "needs a pair" in noted.text
    assert not noted.is_decisive


def test_a_fault_of_the_machine_or_of_the_fit_is_not_hidden(monkeypatch):
    with pytest.raises(RuntimeError, match="CUDA error"):
        objection(failing_on_one_image(RuntimeError("CUDA error: launch failure")), ZERO_TO_ONE)
    monkeypatch.setattr("deepinv.models.input_range.remembered._mixture", None)
    with pytest.raises(TypeError):
        objection(remembering(small(), photographs()), ZERO_TO_ONE)
