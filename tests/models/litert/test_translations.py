"""Each entry of the table computes what ONNX Runtime does, in float and in integers."""

import zlib

import numpy as np
import pytest
import torch

from deepinv.compression.quantization import integer_forms
from deepinv.compression.quantization.gptq_rounding import choose_grid
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.integer_placement import IntegerPlacer
from deepinv.compression.quantization.layers import find_layers, normalize_layers
from deepinv.compression.quantization.probe import Probe
from deepinv.compression.quantization.qdq import insert_quantizers, quantize_weights
from deepinv.compression.quantization.ranges import Grid
from deepinv.compression.quantization.targets import TARGETS
from deepinv.errors import UserError
from deepinv.models.litert.operators.table import TRANSLATIONS
from tests.models.litert.cases import cases_of
from tests.models.litert.files import (
    float_operators_of,
    graph_from,
    in_litert,
    in_onnx_runtime,
    written,
)

pytest.importorskip("ai_edge_litert")


def examples(operator, seed):
    rng = np.random.default_rng([zlib.crc32(operator.encode()), seed])
    cases, shape = cases_of(rng)
    for text, constants in cases[operator]:
        model = graph_from(text, constants, shape, rng)
        assert operator in {node.op_type for node in model.graph.node}
        yield text, model, rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("operator", TRANSLATIONS)
def test_an_operator_computes_what_onnx_runtime_does(operator):
    for seed in range(3):
        for text, model, x in examples(operator, seed):
            (expected,), (output,) = in_onnx_runtime(model, x), in_litert(written(model, x), x)
            np.testing.assert_allclose(output, expected, 1e-4, 1e-4, err_msg=text, strict=True)


@pytest.mark.parametrize(
    "text", ["e = Slice(x, three, end, axis) a = Relu(x)", "a, e = Split<axis=1>(x, sizes)"]
)
def test_an_empty_part_adds_nothing_to_a_concatenation(text):
    rng, shape = np.random.default_rng(0), (1, 3, 8, 8)
    constants = {"three": [3], "end": [99], "axis": [1], "sizes": [3, 0]}
    model = graph_from(f"{text} y = Concat<axis=1>(a, e)", constants, shape, rng)
    x = rng.standard_normal(shape, np.float32)
    np.testing.assert_array_equal(in_litert(written(model, x), x), in_onnx_runtime(model, x))


def in_integers(model, x):
    """``model`` with every tensor on a grid that covers it, and its weights rounded."""
    graph, target = Graph.of(model), TARGETS["litert"].in_integers_only()
    normalize_layers(graph)
    integer_forms.prepare(graph)
    layers = find_layers(graph)
    placement = IntegerPlacer(graph, layers, fuses_outputs=True).place()
    sites = [name for name in placement.sites if name in graph.tensors()]
    grids = {}
    for name, values in Probe(graph, sites)({"x": x}).items():
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        grids[name] = Grid((high - low) / 255, round(-255 * low / (high - low)))
    weight_grids = {}
    for layer in layers:
        weights = layer.matrix()[..., : layer.width]
        weight_grids[layer.name] = choose_grid(weights, torch.ones(()), 8, torch.tensor(1e-12))
        matrix = layer.matrix()
        matrix[..., : layer.width] = weight_grids[layer.name].nearest(weights)
        layer.store(matrix)
    insert_quantizers(graph, placement, grids, target)
    integer_forms.quantize_operands(graph)
    return quantize_weights(graph, weight_grids, target).model()


@pytest.mark.parametrize(
    "operator", sorted({*integer_forms.INTEGER_FORMS, "BatchNormalization", "Div", "HardSwish"})
)
def test_an_integer_form_leaves_no_float_operator(operator):
    accepted = 0
    for text, model, x in examples(operator, seed=0):
        try:
            quantized = in_integers(model, x)
        except UserError:  # this use of it has no integer form
            continue
        accepted += 1
        file = written(quantized, x, integer_only=True)
        assert float_operators_of(file) == ["QUANTIZE", "DEQUANTIZE"], text
        (expected,), (output,) = in_onnx_runtime(model, x), in_litert(file, x)
        assert np.abs(output - expected).max() < 0.05 * np.abs(expected).max(), text
    assert accepted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = NonZero(x) b = Cast<to=1>(a) y = Atan(b)", r"of NonZero \(1 node\(s\)\), Atan"),
        ('y = Resize<mode="cubic">(x, , scales)', "a Resize node that is cubic"),
        ("k = Relu(x) y = Conv(x, k)", "a Conv node whose input 2 is not a constant"),
        *(
            (f"m = Greater(x, x) a = Cast<to=7>(m) i = ReduceMax<keepdims=0>(a) {text}", "size dep")
            for text in (
                'n = Add(i, sizes) y = Resize<mode="linear">(x, , , n)',
                "n = Add(i, sizes) y = Reshape(x, n)",
                "n = Add(i, sizes) y = Expand(x, n)",
                "n = Add(i, count) y, j = TopK(x, n)",
            )
        ),
    ],
)
def test_what_has_no_translation_is_named(text, message):
    rng, shape = np.random.default_rng(0), (1, 3, 8, 8)
    constants = {"scales": [1.0, 1, 2, 2], "sizes": list(shape), "count": [2]}
    model = graph_from(text, constants, shape, rng)
    with pytest.raises(UserError, match=message):
        written(model, rng.standard_normal(shape, np.float32))
