"""ONNX files as their vendors wrote them."""

import copy
import sys

import onnx
import pytest
import torch
from torch.nn import functional as F

from deepinv.errors import UserError
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.outputs.head import last_activation
from tests.compression.quantization.graphs import build, sample, weights
from tests.reference import close
from tests.vendor import FILES, WITHOUT_GRADIENT, around, bytes_and_a_factor, vendor_file

pytest.importorskip("onnx2torch")
from deepinv.models.onnx.network import OnnxNetwork


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("nhwc", [False, True])
def test_batches_and_gradients_through_a_file_for_one_image(tmp_path, opset, nhwc):
    network = OnnxNetwork(vendor_file(tmp_path, opset, nhwc=nhwc))
    assert network.input_size == (3, 8, 12)
    x = torch.rand(5, 3, 8, 12)
    close(tuple(network(x)), tuple(OnnxModule(network.file)(network.as_input(x))), 1e-4)
    network.double()
    assert torch.autograd.gradcheck(
        lambda x: network(x)[0], x[:2].double().requires_grad_(), fast_mode=True
    )


def test_the_reshapes_of_pytorchs_default_exporter_have_a_gradient(tmp_path):
    model = build("a = Conv(x, w)  y = Reshape<allowzero=1>(a, s)", w=(2, 3, 1, 1), s=[-1, 128])
    network = opened(tmp_path, model)
    assert network(sample("test", slice(0, 3)).requires_grad_()).requires_grad
    assert network.no_gradient is None


def opened(folder, model, inputs=None):
    onnx.save(model, folder / "net.onnx")
    return OnnxNetwork(folder / "net.onnx", inputs)


@pytest.mark.parametrize("name", FILES)
def test_any_file_runs_as_in_onnx_runtime_and_most_have_a_gradient(tmp_path, name):
    model, x = FILES[name](), sample("test", slice(0, 3)).requires_grad_()
    network = opened(tmp_path, model)
    y = network(x)
    torch.testing.assert_close(y, OnnxModule(model.SerializeToString())(x), atol=1e-5, rtol=1e-4)
    if name in WITHOUT_GRADIENT:
        with pytest.raises(UserError, match=f"has none: .*the {WITHOUT_GRADIENT[name]} node b"):
            y.sum().backward()
    else:
        assert network.no_gradient is None
        assert torch.autograd.grad(y.square().sum(), x)[0].any()


def test_a_wrong_conversion_is_left_out_even_if_the_output_is_too_faint_to_show_it(tmp_path):
    model, x = FILES["faint_sigmoid"](), sample("test", slice(0, 2))
    network = opened(tmp_path, model)
    next(network.parameters()).mul_(1.1)
    assert torch.equal(network(x), OnnxModule(model.SerializeToString())(x))
    assert "does not reproduce the Conv node a" in network.no_gradient
    assert last_activation(network(x.requires_grad_())) == "sigmoid"


def test_a_file_runs_without_onnx2torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx2torch", None)
    network = copy.deepcopy(OnnxNetwork(vendor_file(tmp_path, 13)))
    assert network(torch.rand(2, 3, 8, 12))[0].shape == (2, 4)
    assert "pip install onnx2torch" in network.no_gradient


@pytest.mark.parametrize("batch", ["N", 2])
def test_a_file_takes_any_batch_whatever_it_declares(tmp_path, batch):
    shape = [1 if batch == "N" else batch, 128]
    model = build("a = Conv(x, w) y = Reshape(a, s)", batch=batch, w=(2, 3, 1, 1), s=shape)
    x = sample("test", slice(0, 5))
    expected = F.conv2d(x, torch.tensor(weights("w", 2, 3, 1, 1)).float()).flatten(1)
    close(opened(tmp_path, model)(x), expected, 1e-5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, r"takes factor\[FLOAT, Nx1\]. Give the values"),
        ({"fact": 1}, "names fact, but the graph's inputs are factor, x"),
        ({"factor": [1, 2]}, "does not fit factor"),
        ({"factor": 1, "x": 0}, "no input for the images"),
    ],
)
def test_the_other_inputs_need_values_that_fit(tmp_path, inputs, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, bytes_and_a_factor(), inputs)


@pytest.mark.parametrize("middle", ["b = PRelu(a, slope)", "b = ScatterND(a, places, rows)"])
def test_a_twin_runs_under_autocast(tmp_path, middle):
    constants = {"slope": (8, 1, 1), "places": [[0, 0]], "rows": (1, 6, 6)}
    model = around(middle, **{name: value for name, value in constants.items() if name in middle})
    network, x = opened(tmp_path, model), sample("test", slice(0, 3)).requires_grad_()
    expected = network(x)
    with torch.autocast("cpu"):
        found = network(x)
    assert network.no_gradient is None
    assert (found - expected).norm() < 0.03 * expected.norm()
