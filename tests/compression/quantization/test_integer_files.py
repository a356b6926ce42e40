"""Files for LiteRT, and files without a float operator."""

import numpy as np
import onnx
import pytest
import torch

from deepinv.compression.quantization.graph import Graph, names_of
from deepinv.compression.quantization.integer_placement import GatePlacer
from deepinv.compression.quantization.layers import find_layers
from deepinv.compression.quantization.probe import Probe
from deepinv.compression.quantization.ranges import observe
from deepinv.compression.quantization.streams import equalize_streams, stream_factors
from deepinv.distributed.group import Group
from deepinv.errors import UserError
from deepinv.models.litert.runtime import LiteRtModule
from deepinv.models.onnx.runtime import OnnxModule
from tests.compression.quantization.graphs import (
    GRAPHS,
    build,
    error,
    fit,
    graph_of,
    sample,
    weights,
)
from tests.models.litert.files import float_operators_of, operators_of, written

pytest.importorskip("ai_edge_litert")


def swish_block(spread=30):
    """EfficientNet's block, 15 by 15, with channels whose ranges differ by ``spread``."""
    sizes = np.geomspace(1, spread, 64).reshape(64, 1, 1, 1)
    return build(
        """s = Conv<pads=[6,6,5,5]>(x, ws)  a = Conv(s, wa)  ag = Sigmoid(a)  ay = Mul(a, ag)
        b = Conv<group=64, pads=[1,1,1,1]>(ay, wb)  bg = Sigmoid(b)  by = Mul(b, bg)
        m = GlobalAveragePool(by)  g = Conv(m, wg)  gs = Sigmoid(g)  e = Mul(by, gs)
        c = Conv(e, wc)  r = Add(c, s)  d = Conv(r, wd)  y = Flatten(d)""",
        wa=weights("wa", 64, 48, 1, 1) * sizes,
        wb=weights("wb", 64, 1, 3, 3) / sizes,
        **{"ws": (48, 3, 5, 5), "wg": (64, 64, 1, 1), "wc": (48, 64, 1, 1), "wd": (32, 48, 1, 1)},
    )


def for_litert(model, integer_only=False):
    """The result, its ``.tflite`` file, and that file's relative error."""
    result = fit(model, target="litert", integer_only=integer_only)
    images = sample("test", slice(0, 16))
    file = written(
        onnx.load_from_string(result.file), images[:1].numpy(), integer_only=integer_only
    )
    output = LiteRtModule(file)(images.permute(0, 2, 3, 1))
    expected = OnnxModule(model.SerializeToString())(images)
    return result, file, float((output - expected).norm() / expected.norm())


def test_a_swish_stays_in_integers_for_litert():
    result, file, file_error = for_litert(swish_block())
    # The last layer writes float, and the flattening transposes that.
    assert set(float_operators_of(file)) <= {
        "QUANTIZE",
        "DEQUANTIZE",
        "CONV_2D",
        "TRANSPOSE",
        "RESHAPE",
    }
    assert float_operators_of(file).count("CONV_2D") == 1
    assert not result.float_operators
    assert file_error < 0.04


def test_a_block_that_integers_would_slow_keeps_only_its_weights_in_them():
    model = build(
        "a = Conv(x, wa) h = HardSwish(a) b = Conv<group=8>(h, wb) k = HardSwish(b) y = Flatten(k)",
        **{"wa": (8, 3, 1, 1), "wb": (8, 1, 3, 3)},
    )
    result, file, file_error = for_litert(model)
    names = [name for name, _ in operators_of(file)]
    assert (names.count("QUANTIZE"), names.count("DEQUANTIZE")) == (0, 2)
    assert set(result.layer_bits.values()) == {8}
    assert file_error < 0.01


def test_a_transformer_keeps_its_function_in_litert():
    assert for_litert(GRAPHS["transformer"]())[2] < 0.03


def test_no_weight_is_minus_128_which_litert_forbids():
    graph = graph_of(fit(GRAPHS["residual"](), target="litert").file)
    codes = [array for array in graph.constants.values() if array.dtype == np.int8]
    assert min(array.min() for array in codes) == -127


def test_a_stream_through_gates_keeps_the_function_and_evens_the_channels():
    graph, given = Graph.of(swish_block()), {"x": sample("test", slice(0, 8)).numpy()}
    placer = GatePlacer(graph, find_layers(graph), fuses_outputs=True)
    sites = {name: site for name, site in placer.place().sites.items() if not site.fixed_range}
    before = observe(graph, sites, [given], Group())
    factors, predicted = stream_factors(graph, before, sites, placer.integer_gates)
    equalized = equalize_streams(graph, factors, placer.integer_gates)
    after = observe(equalized, sites, [given], Group())

    def spread(observed):
        return observed["ay"].max_magnitude().max() / observed["ay"].max_magnitude().min()

    assert spread(after) < spread(before) / 4
    torch.testing.assert_close(after["ay"].high, predicted["ay"].high, rtol=1e-3, atol=1e-3)
    outputs = [Probe(version, ["y"])(given)["y"] for version in (equalized, graph)]
    np.testing.assert_allclose(*outputs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("make", [swish_block, GRAPHS["residual"], GRAPHS["mobile"]])
def test_an_integer_only_file_for_litert_is_float_only_at_its_ends(make):
    result, file, file_error = for_litert(make(), integer_only=True)
    assert float_operators_of(file) == ["QUANTIZE", "DEQUANTIZE"]
    assert not result.float_operators
    assert file_error < 0.08


@pytest.mark.parametrize("make", [swish_block, GRAPHS["mobile"], GRAPHS["awkward"]])
def test_each_node_of_an_integer_only_onnx_file_stands_between_quantizers(make):
    model = make()
    result = fit(model, integer_only=True)
    graph = graph_of(result.file)
    for node in graph.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            continue
        operands = [x for x in node.inputs if x.name not in graph.constants]
        assert {x.producer().op_type for x in operands} == {"DequantizeLinear"}
        assert not any(array.dtype.kind == "f" for array in graph.constant_inputs(node))
        assert [reader.op_type for reader in node.outputs[0].consumers()] == ["QuantizeLinear"]
    assert names_of(graph.nodes.outputs) == ["y"]
    assert error(result.file, model) < 0.1


def test_integer_only_names_the_operators_that_have_no_such_form():
    with pytest.raises(UserError, match=r"no integer form of LayerNormalization \(as in n\), Add"):
        fit(GRAPHS["transformer"](), integer_only=True)
    with pytest.raises(UserError, match="integer_only needs target to be generic or litert"):
        fit(GRAPHS["residual"](), target="openvino", integer_only=True)
