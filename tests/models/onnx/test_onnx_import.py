"""ONNX files as their vendors wrote them."""

import pytest
import torch

from deepinv.errors import UserError
from deepinv.models.onnx.export import OnnxModule
from tests.reference import close
from tests.vendor import vendor_file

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


def test_an_unknown_operator_is_named(tmp_path):
    with pytest.raises(UserError, match=r"operator\(s\) Hardmax"):
        OnnxNetwork(vendor_file(tmp_path, 13, activation="Hardmax"))


def test_a_wrong_conversion_is_noticed(tmp_path):
    network = OnnxNetwork(vendor_file(tmp_path, 13))
    next(network.parameters()).mul_(1.5)
    with pytest.raises(UserError, match="differs from ONNX Runtime"):
        network(torch.rand(2, 3, 8, 12))
