"""Quantizing whole graphs."""

import numpy as np
import onnx
import pytest

from deepinv.compression.quantization.effort import EFFORTS
from deepinv.compression.quantization.equalization import Equalizer
from deepinv.compression.quantization.quantizer import Quantizer
from deepinv.compression.quantization.targets import TARGETS
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import UserError
from deepinv.models.onnx.runtime import Level, OnnxModule
from tests.compression.quantization.graphs import (
    GRAPHS,
    build,
    error,
    far_from_zero,
    fit,
    fitted,
    graph_of,
    mobile,
    sample,
    sources,
)
from tests.vendor import FILES

ONNX_TARGETS = [name for name, rules in TARGETS.items() if not rules.writes_tflite]


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize(
    ("bits", "target", "limit"),
    [
        *((8, target, 0.07) for target in ONNX_TARGETS),
        (4, "generic", 0.25),
        (4, "onnxruntime", 0.25),
    ],
)
def test_a_file_is_a_valid_drop_in_close_to_float(name, bits, target, limit):
    model, result = GRAPHS[name](), fitted(name, bits, target)
    quantized = onnx.load_from_string(result.file)
    onnx.checker.check_model(quantized, full_check=True)
    assert quantized.graph.input == model.graph.input
    assert quantized.graph.output == model.graph.output
    opset = 13 if name == "detector" and bits == 8 else 21
    assert [(one.domain, one.version) for one in quantized.opset_import] == [("", opset)]
    assert 0 < error(result.file, model) < limit
    assert result.convolutions[0] == result.convolutions[1] or target == "onnxruntime"
    assert len(result.layer_errors) == len(result.layer_bits)


@pytest.mark.parametrize("name", [k for k in FILES if k != "faint_sigmoid"])
def test_what_onnx_runtime_runs_is_quantized_in_the_oldest_form_that_serves(name):
    model = FILES[name]()
    quantized = onnx.load_from_string(file := fit(model).file)
    onnx.checker.check_model(quantized)
    assert 0 < error(file, model) < 0.07
    assert quantized.graph.input == model.graph.input
    assert quantized.metadata_props == model.metadata_props
    opset = max(model.opset_import[0].version, 13)
    assert quantized.opset_import[0].version == opset
    assert quantized.ir_version == {13: 7, 18: 8, 20: 9, 21: 10}[opset]


def test_a_scale_and_a_hard_swish_that_are_spelled_out_cost_no_more_than_the_short_form():
    operators = fit(FILES["weights_in_nodes"]()).float_operators
    assert sorted(operators.values()) == ["HardSigmoid", "Mul"]


def test_the_first_last_and_depthwise_layers_keep_eight_bits():
    result = fitted("mobile", 4)
    assert [name for name, bits in result.layer_bits.items() if bits == 4] == [
        f"w{layer}" for layer in "gchi"
    ]


def test_the_last_layers_error_is_that_of_the_files_output():
    result = fitted("mobile", 4)
    images = sample("check", slice(0, 8))
    output = OnnxModule(result.file, Level.ORT_DISABLE_ALL)(images)
    expected = OnnxModule(mobile().SerializeToString())(images)
    assert list(result.layer_errors) == list("abgcdhiy")
    assert result.layer_errors["y"] == pytest.approx(
        float((output - expected).norm() / expected.norm()), rel=0.02
    )


def test_equalization_rescues_channels_of_uneven_ranges(monkeypatch):
    equalized = error(fitted("mobile").file, mobile())
    monkeypatch.setattr(Equalizer, "can_equalize", lambda *_: False)
    monkeypatch.setitem(EFFORTS, "full", EFFORTS["full"]._replace(float_share=0))
    assert error(fit(mobile()).file, mobile()) > 3 * equalized


def test_a_ruinous_tensor_does_not_hide_what_equalization_gains():
    sizes = np.array([1, 1 / 60, 1 / 60])
    model = far_from_zero(
        "a = Conv(x, shrink) b = Neg(a) t1 = Conv<group=3>(b, grow)",
        shrink=np.diag(sizes)[..., None, None],
        grow=(-1 / sizes).reshape(3, 1, 1, 1),
    )
    result = fit(model)
    assert result.float_tensors == ["input of t3"]
    assert error(result.file, model) < 0.06


def test_a_tensor_that_no_grid_can_hold_stays_in_float():
    model = far_from_zero()
    result = fit(model)
    assert result.float_tensors == ["input of t3"]
    assert result.convolutions == (8, 9)
    assert result.float_operators["t3"] == "Conv"
    assert error(result.file, model) < 0.06


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("transformer", "n m a z l w"), ("detector", "scores g boxes")],
)
def test_masks_residual_streams_and_box_arithmetic_stay_in_float(name, nodes):
    result = fitted(name)
    graph = graph_of(result.file)
    for node in nodes.split():
        assert node in result.float_operators
        assert "DequantizeLinear" not in sources(graph, node)


def test_a_fit_in_blocks_is_nearly_as_good_as_a_whole_one(monkeypatch):
    whole = fitted("residual").file
    monkeypatch.setitem(EFFORTS, "full", EFFORTS["full"]._replace(max_block_width=40))
    model = GRAPHS["residual"]()
    file = fit(model).file
    assert file != whole and error(file, model) < 1.3 * error(whole, model)


def test_a_quantizer_gives_the_same_file_each_time():
    assert fit(mobile()) == fitted("mobile")


def test_a_sequence_may_be_live_across_a_layer():
    model = build(
        """a = Conv(x, wa)  s = SplitToSequence<axis=1>(a, two)  l = SequenceAt(s, first)
        b = Conv(l, wb)  e = SequenceInsert(s, b)  c = ConcatFromSequence<axis=1>(e)
        d = Conv(c, wd)  y = Flatten(d)""",
        **{"wa": (4, 3, 1, 1), "wb": (2, 2, 1, 1), "wd": (2, 6, 1, 1), "two": 2, "first": 0},
    )
    assert 0 < error(fit(model).file, model) < 0.05


def check_ranks(name, alone):
    group, model = Group.of(), GRAPHS[name]()
    result = fit(model, group=group)
    assert all(one == result for one in all_gather_objects(result, group))
    assert result._replace(file=b"", layer_errors={}) == alone._replace(file=b"", layer_errors={})
    assert result.layer_errors == pytest.approx(alone.layer_errors, rel=0.2)
    assert error(result.file, onnx.load_from_string(alone.file)) < error(alone.file, model)


@pytest.mark.parametrize("name", ["mobile", "detector"])
def test_three_ranks_agree_with_each_other_and_with_one(ranks, name):
    ranks.run(check_ranks, name, fitted(name))


def two_inputs():
    model = build("a = Conv(x, w) b = Add(a, z) y = Flatten(b)", w=(2, 3, 1, 1))
    model.graph.input.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [1]))
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: build("y = Flatten(x)"), {}, "no convolution or linear layer"),
        (lambda: build("y = Unheard(x)"), {}, "cannot be loaded.*Unheard"),
        (two_inputs, {}, "the graph takes z"),
        (lambda: onnx.load_from_string(fitted("mobile").file), {}, "already quantized"),
        (
            lambda: build("a = Conv(x, w) y = Flatten(a)", w=np.full((2, 3, 1, 1), np.nan)),
            {},
            "weights of a are not finite",
        ),
        (mobile, {"target": "npu"}, "one of generic, onnxruntime"),
        (mobile, {"weight_bits": 6}, "4 or 8"),
        (mobile, {"weight_bits": 4, "target": "tensorrt"}, "must be 8 for the tensorrt"),
    ],
)
def test_what_cannot_be_quantized_is_refused_before_any_image(make, options, message):
    with pytest.raises(UserError, match=message):
        Quantizer(make(), **{"weight_bits": 8, "target": "generic", **options})
