"""``task=quantize``."""

from functools import partial

import onnx
import onnxruntime
import pytest
from torch import nn

from deepinv.images.idx import read_idx
from deepinv.models import fashion
from tests.commands import summary, train
from tests.reference import trained

QUANTIZE = ["task=quantize", "task.images=20", "task.steps=30", "precision=fp32"]


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantize")
    train(folder, *QUANTIZE, "task.weight_bits=4", report=True, all_images=True)
    return folder


def test_the_file_is_packed_and_scores_what_the_summary_says(four_bits):
    figures, model = summary(four_bits), onnx.load(four_bits / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    weights = [one for one in model.graph.initializer if sum(side > 1 for side in one.dims) > 1]
    kinds = sorted(onnx.TensorProto.DataType.Name(one.data_type) for one in weights)
    assert kinds == ["INT8"] * 2 + ["UINT4"] * 4
    assert (
        (four_bits / "model.onnx").stat().st_size == figures["bytes"] < 0.75 * figures["parameters"]
    )
    assert "BatchNormalization" in figures["float_operators"].values()
    assert "BatchNormalization" in (four_bits / "report.html").read_text()
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    session = onnxruntime.InferenceSession(four_bits / "model.onnx")
    logits = session.run(["logits"], {"images": (images / 255).numpy()})[0]
    assert (logits.argmax(1) == labels.numpy()).sum() / 10 == pytest.approx(figures["accuracy"])
    assert figures["accuracy"] > figures["float_accuracy"] - 2


def test_three_ranks_with_controls(ranks, four_bits, tmp_path):
    ranks.run(
        partial(train, all_images=True), tmp_path, *QUANTIZE, "task.weight_bits=4", "controls=true"
    )
    figures = summary(tmp_path)
    assert figures["accuracy"] == pytest.approx(summary(four_bits)["accuracy"], abs=1.5)
    assert figures["eval_images"] == 1000
    scored = {name: one["eval_images"] for name, one in figures["controls"].items()}
    assert scored == {"synthetic": 980, "noise": 980, "pink": 980, "real": 980}
    assert len({path.read_bytes() for path in tmp_path.rglob("model.onnx")}) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task.weight_bits=3", "task.weight_bits=3: .*4 or 8"),
        ("task.activation_bits=4", "task.activation_bits=4: .*8"),
        ("task.control=real", "task.data=null"),
    ],
)
def test_a_bad_setting(refused, change, message):
    refused(message, *QUANTIZE, change)


class Branching(nn.Sequential):
    def __init__(self):
        super().__init__(*trained(fashion.build("student").network))

    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x)


def test_a_model_that_cannot_be_exported_is_refused_before_synthesis(refused):
    model = ["model.source=custom", f"model.factory={__name__}:Branching"]
    fed = ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    refused("cannot be exported to ONNX", *QUANTIZE, *model, *fed)
    refused("torch.export cannot write the student", "student=pruned", *model, *fed, export=True)
