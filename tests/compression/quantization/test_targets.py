"""The files are in the forms that runtimes accelerate."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import deepinv
from deepinv.models.onnx.runtime import OnnxModule
from tests.compression.quantization.graphs import (
    GRAPHS,
    build,
    error,
    fit,
    fitted,
    graph_of,
    kernels,
    sample,
    sources,
)
from tests.vendor import FILES


def integer_layers(graph, result):
    """Each layer in integers, with the DequantizeLinear nodes of its input and its weights."""
    layers = []
    for name in result.layer_errors:
        if f"input of {name}" not in result.float_tensors:
            node = graph.nodes.node(name)
            x, weight = (tensor.producer() for tensor in node.inputs[:2])
            assert x.op_type == weight.op_type == "DequantizeLinear"
            layers.append((node, x, weight))
    assert len(layers) == len(result.layer_bits) - len(result.float_tensors)
    return layers


@pytest.mark.parametrize("name", GRAPHS)
def test_no_pair_of_products_saturates_int16_without_vnni(name):
    result = fitted(name)
    graph = graph_of(result.file)
    for node, x, weight in integer_layers(graph, result):
        codes, _, zero = graph.constant_inputs(weight)
        assert codes.dtype == np.int8 and not zero.any()
        assert graph.constant(x.inputs[2]).dtype == np.uint8
        # Depthwise kernels widen to 16 bits before they multiply.
        if codes.shape[:2] != (node.attributes.get_int("group"), 1):
            assert 2 * 255 * np.abs(codes.astype(int)).max() <= 2**15 - 1


@pytest.mark.parametrize("name", GRAPHS)
def test_a_tensorrt_file_keeps_the_rules_of_explicit_quantization(name):
    result = fitted(name, 8, "tensorrt")
    graph = graph_of(result.file)
    for node, x, weight in integer_layers(graph, result):
        assert graph.constant(x.inputs[1]).shape == ()
        is_first = node.op_type == "Conv" or node.attributes.get_int("transB")
        assert weight.attributes.get_int("axis") == (0 if is_first else 1)
        assert all(graph.constant(bias).dtype == np.float32 for bias in node.inputs[2:])
    for node in graph.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = map(graph.constant, node.inputs[1:])
            assert scale.dtype == np.float32 and (scale > 0).all()
            assert zero.dtype == np.int8 and not zero.any()


@pytest.mark.slow
def test_a_module_for_tensorrt_gets_a_fixed_height_and_width(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    images = torch.rand(8, 3, 12, 16)
    model(images)
    fed = {"input_size": (3, 12, 16), "mean": 0.5, "std": 0.25, "output": "raw"}
    short = {"images": images, "eval_holdout": 0, "progress": False}
    deepinv.quantize(model.eval(), target="tensorrt", **fed, **short).save(tmp_path)
    graph = onnx.load(tmp_path / "model.onnx").graph
    shapes = [
        [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]
    assert shapes == [["batch", 3, 12, 16], ["batch", 2, 10, 14]]


def test_tensorrt_gets_a_quantized_shortcut_beside_a_float_branch():
    graph = graph_of(fitted("residual", 8, "tensorrt").file)
    assert sources(graph, "s") == ["Conv", "DequantizeLinear"]


def test_the_float_operators_of_an_openvino_file_are_nodes_of_that_file():
    result = fit(FILES["weights_in_nodes"](), target="openvino")
    nodes = {node.name: node.op_type for node in graph_of(result.file).nodes}
    assert result.float_operators.items() <= nodes.items()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", ["residual", "mobile"])
def test_onnx_runtime_runs_the_layers_in_integers(name, bits, tmp_path):
    result = fitted(name, bits)
    fused = kernels(result.file, tmp_path)
    assert (fused["QLinearConv"], fused["QGemm"]) == (result.convolutions[1], 1)
    if name == "residual":
        assert (fused["QLinearAdd"], fused["Relu"]) == (1, 0)


def test_onnx_runtime_runs_a_transformers_linear_layers_in_integers(tmp_path):
    assert kernels(fitted("transformer").file, tmp_path)["MatMulIntegerToFloat"] == 6


@pytest.mark.parametrize("bits", [8, 4])
def test_for_onnx_runtime_a_mobile_network_loads_as_the_float_one_does(bits, tmp_path):
    result = fitted("mobile", bits, "onnxruntime")
    assert max(result.layer_bits.values()) == 8
    assert kernels(result.file, tmp_path) == kernels(
        GRAPHS["mobile"]().SerializeToString(), tmp_path
    )


def test_for_onnx_runtime_only_a_block_that_pays_for_its_border_is_in_integers(tmp_path):
    chain = " ".join(
        f"t{i + 1} = Conv<pads=[1,1,1,1]>(r{i}, w) r{i + 1} = Relu(t{i + 1})" for i in range(4)
    )
    model = build(
        f"a = Conv(x, wa) r0 = HardSwish(a) {chain} e = Conv(r4, we) f = Flatten(e) "
        "y = Gather<axis=1>(f, table)",
        **{"wa": (64, 3, 1, 1), "w": (64, 64, 3, 3), "we": (8, 64, 1, 1), "table": np.arange(300)},
    )
    result = fit(model, target="onnxruntime")
    fused = kernels(result.file, tmp_path)
    assert (fused["QLinearConv"], fused["Cast"], result.convolutions) == (4, 0, (4, 6))
    assert onnx.TensorProto.INT64 not in {
        one.data_type for one in onnx.load_from_string(result.file).graph.initializer
    }
    assert error(result.file, model) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "target"), [(8, "generic"), (4, "generic"), (8, "openvino")])
@pytest.mark.parametrize("name", ["residual", "mobile"])
def test_openvino_runs_the_convolutions_in_integers(name, bits, target):
    core, result = pytest.importorskip("openvino").Core(), fitted(name, bits, target)
    model = core.read_model(result.file)
    model.reshape([4, 3, 8, 8])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    notes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kinds = [(one["layerType"].astype(str), one["runtimePrecision"].astype(str)) for one in notes]
    precisions = [precision for kind, precision in kinds if kind == "Convolution"]
    assert len(precisions) == result.convolutions[1] and set(precisions) <= {"u8", "i8"}
    assert target != "openvino" or "HardSigmoid" not in dict(kinds)  # it is fused
    images = sample("test", slice(0, 4))
    expected = OnnxModule(result.file)(images)
    assert (
        torch.from_numpy(compiled(images.numpy())[0]) - expected
    ).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("opset", [13, 18])
def test_a_mean_over_the_map_is_taken_one_axis_at_a_time(opset):
    mean = "ReduceMean<axes=[2,3]>(ar)" if opset == 13 else "ReduceMean(ar, axes)"
    model = build(
        f"a = Conv(x, wa)  ar = Relu(a)  m = {mean}  b = Conv(m, wb)  y = Flatten(b)",
        opset=opset,
        **{"wa": (8, 3, 3, 3), "wb": (5, 8, 1, 1), "axes": [-1, -2]},
    )
    file = fit(model).file
    assert [one.op_type for one in onnx.load_from_string(file).graph.node].count("ReduceMean") == 2
    assert error(file, model) < 0.03
