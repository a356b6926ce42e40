"""Exporting, simplifying and running ONNX graphs."""

import os
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

from deepinv.errors import UserError
from deepinv.models.onnx.export import export_graph, simplify
from deepinv.models.onnx.runtime import OnnxModule
from tests.commands import ROOT
from tests.compression.quantization.graphs import build, detector, sample
from tests.vendor import FILES


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 2)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.norm(self.stem(x))
        return x, self.head(x)


class OneImage(TwoHeads):
    def forward(self, x):
        return self.stem(x).view(1, 144)


@pytest.mark.slow
def test_an_export_is_folded_named_and_free_of_paths():
    model, images = TwoHeads().eval(), sample("test", slice(0, 5))
    graph = export_graph(model, images[:1], ["features", "boxes"])
    assert [one.name for one in graph.graph.output] == ["features", "boxes"]
    assert [one.op_type for one in graph.graph.node] == ["Conv", "MatMul", "Add"]
    assert [one.name for one in graph.graph.node][:2] == ["stem", "head"]
    assert [one.input[1] for one in graph.graph.node][:2] == ["stem.weight", "head.weight"]
    assert [one.domain for one in graph.opset_import] == [""]
    assert graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert b".py" not in graph.SerializeToString()
    torch.testing.assert_close(OnnxModule(graph.SerializeToString())(images), model(images))


@pytest.mark.slow
def test_a_model_for_one_image_is_exported_with_a_fixed_batch():
    model, images = OneImage().eval(), sample("test", slice(0, 3))
    graph = export_graph(model, images)
    assert graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    expected = torch.cat([model(one) for one in images.split(1)])
    torch.testing.assert_close(OnnxModule(graph.SerializeToString())(images), expected)


@pytest.mark.slow
def test_a_fully_convolutional_model_has_free_axes_and_the_oldest_opset_that_serves():
    layers = nn.Conv2d(3, 4, 3, 2), nn.GELU(), nn.Upsample(scale_factor=2), nn.Conv2d(4, 3, 1)
    model, images = nn.Sequential(*layers).eval(), torch.rand(1, 3, 13, 22)
    graph = export_graph(model, sample("test", slice(0, 2)))
    axes = graph.graph.input[0].type.tensor_type.shape.dim
    assert [one.dim_param for one in axes] == ["batch", "", "height", "width"]
    assert (graph.opset_import[0].version, graph.ir_version) == (13, 7)
    torch.testing.assert_close(OnnxModule(graph.SerializeToString())(images), model(images))


@pytest.mark.parametrize(
    ("name", "opset"), [("gelu", 13), ("split", 17), ("group_norm", 18), ("yolo_style", 19)]
)
def test_a_graph_keeps_its_function_at_another_opset(name, opset):
    model, images = FILES[name](), sample("test", slice(0, 3))
    onnx.checker.check_model(moved := simplify(model, opset), full_check=True)
    assert moved.opset_import[0].version == opset
    outputs = (OnnxModule(one.SerializeToString())(images) for one in (moved, model))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)


def test_a_node_that_an_older_opset_lacks_is_named():
    model = build('y = Resize<antialias=1, mode="linear">(x, , half)', half=[1, 1, 0.5, 0.5])
    with pytest.raises(UserError, match="opset 17 has no form of the Resize node y"):
        simplify(model, 17)


def opset_nine():
    model = build(
        """a = Conv(x, w)  n = BatchNormalization(a, gain, shift, shift, gain)
        u = Upsample(n, scales)  y = Flatten(u)""",
        opset=9,
        **{"w": (2, 3, 3, 3), "gain": [1.0, 2], "shift": (2,), "scales": [1.0, 1, 2, 2]},
    )
    model.ir_version = 3
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims)
        for one in model.graph.initializer
    )
    return model


@pytest.mark.parametrize(("make", "norms"), [(opset_nine, 0), (detector, 1)])
def test_a_vendors_file_keeps_its_interface_and_its_function(make, norms):
    model, images = make(), sample("test", slice(0, 3))
    simple = simplify(model)
    onnx.checker.check_model(simple, full_check=True)
    assert [(one.domain, one.version) for one in simple.opset_import] == [("", 13)]
    assert list(simple.graph.input) == model.graph.input[:1]
    assert simple.graph.output == model.graph.output
    assert sum(one.op_type == "BatchNormalization" for one in simple.graph.node) == norms
    torch.testing.assert_close(
        *(OnnxModule(k.SerializeToString())(images) for k in (simple, model))
    )


def test_a_fixed_batch_takes_any_number_of_images():
    module = OnnxModule(build("y = Flatten(x)", "float[2,192] y", batch=2).SerializeToString())
    images = sample("test", slice(0, 5))
    assert torch.equal(module(images), images.flatten(1))


def test_an_unknown_operator_is_named():
    with pytest.raises(UserError, match="Unheard"):
        simplify(build("y = Unheard(x)"))


@pytest.mark.slow
def test_telemetry_is_off_before_onnx_runtime_is_imported():
    script = """if True:
        import os, sys
        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(watch)
        import deepinv.compression.quantization.quantizer
    """
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT)
    assert output.split() == [b"1"]


def test_no_other_module_imports_onnx_runtime():
    texts = {path: path.read_text() for path in (ROOT / "deepinv").rglob("*.py")}
    phrases = "import onnxruntime", "from onnxruntime"
    importers = [path for path, text in texts.items() if any(one in text for one in phrases)]
    assert importers == [ROOT / "deepinv/models/onnx/runtime.py"]
