"""Whole jobs that write ``model.tflite``."""

import numpy as np
import onnx
import pytest
import torch

import deepinv
from deepinv.errors import UserError
from deepinv.models import fashion
from deepinv.models.litert.runtime import LiteRtModule, feeding_of
from deepinv.models.onnx.runtime import OnnxModule
from tests.compression.quantization.graphs import build
from tests.models.litert.files import float_operators_of

pytest.importorskip("ai_edge_litert")
pytestmark = pytest.mark.slow

FED = {"input_size": (1, 28, 28), "mean": 0.286, "std": 0.353}
SHORT = {"eval_holdout": 0, "progress": False}


def images_of(count, *size):
    return torch.rand(count, *size, generator=torch.Generator().manual_seed(0))


def test_a_module_becomes_a_file_in_integers_only_with_its_cost(tmp_path):
    model, images = fashion.teacher(), images_of(16, 1, 28, 28)
    result = deepinv.quantize(
        model, **FED, **SHORT, images=images, target="litert", integer_only=True, attempts=["light"]
    )
    result.save(tmp_path)
    file = (tmp_path / "model.tflite").read_bytes()
    assert not (tmp_path / "model.onnx").exists()
    assert (len(file), feeding_of(file)) == (result.summary["bytes"], "rgb_0_to_1")
    assert float_operators_of(file) == ["QUANTIZE", "DEQUANTIZE"]

    logits = LiteRtModule(file)(images.permute(0, 2, 3, 1))
    assert torch.equal(logits, result.model(images))
    expected = model((images - FED["mean"]) / FED["std"])
    assert (logits - expected).norm() < 0.05 * expected.norm()
    cost = result.summary["integer_only_cost"]
    assert cost["ordinary"]["channel_error"] < cost["integer_only"]["channel_error"]
    assert "latency in LiteRT" in str(result) and "Without integer_only" in str(result)


def test_a_file_keeps_its_values_its_tail_and_the_order_and_shapes_of_its_outputs(tmp_path):
    model = build(
        """a = Conv<pads=[1,1,1,1]>(x, wa)  r = Relu(a)  scores = Conv<pads=[1,1,1,1]>(r, wb)
        best = ArgMax<axis=1, keepdims=0>(scores)  other = Conv(r, wc)""",
        "float[N,5,8,8] scores, int64[N,8,8] best, float[N,2,8,8] other",
        opset=13,
        **{"wa": (32, 3, 3, 3), "wb": (5, 32, 3, 3), "wc": (2, 32, 1, 1)},
    )
    onnx.save(model, tmp_path / "net.onnx")
    images = images_of(8, 3, 8, 8)
    result = deepinv.quantize(
        tmp_path / "net.onnx", mean=0.5, std=0.25, **SHORT, images=images, target="litert"
    )
    runtime = LiteRtModule(result.model.file)
    assert [port.name for port in runtime.outputs] == ["scores", "best", "other"]
    assert feeding_of(runtime.file) == "as_original"

    x = (images - 0.5) / 0.25
    outputs, expected = runtime(x.permute(0, 2, 3, 1)), OnnxModule(model.SerializeToString())(x)
    torch.testing.assert_close(outputs, result.model(images), rtol=0, atol=0)
    torch.testing.assert_close(outputs[::2], expected[::2], rtol=0, atol=0.1)
    assert outputs[1].dtype == torch.int64 and (outputs[1] == expected[1]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "litert"}, "no translation to LiteRT of Atan"),
        ({"integer_only": True}, "no integer form of Atan"),
        ({"target": "litert", "weight_bits": 4}, "weight_bits must be 8 for the litert target"),
        ({"integer_only": True, "exclude": "a"}, "exclude keeps layers in float"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_work(settings, message, tmp_path):
    weights = {"wa": (8, 3, 3, 3), "wb": np.ones((2, 8, 1, 1))}
    model = build("a = Conv(x, wa) t = Atan(a) b = Conv(t, wb) y = Flatten(b)", **weights)
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(UserError, match=message):
        deepinv.quantize(tmp_path / "net.onnx", mean=0.5, std=0.25, dry_run=True, **settings)
