"""Equalising the ranges of channels."""

import numpy as np
import onnx.parser
import pytest
import torch

from deepinv.compression.quantization.equalization import (
    Equalizer,
    equalize,
    equalized_name,
)
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import find_layers, normalize_layers
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.probe import Probe
from deepinv.compression.quantization.ranges import observe
from deepinv.compression.quantization.streams import equalize_streams, find_streams, stream_factors
from deepinv.distributed.group import Group
from tests.compression.quantization.graphs import GRAPHS, sample


@pytest.mark.parametrize("name", GRAPHS)
def test_equalization_divides_each_tensor_and_preserves_the_function(name):
    graph, draw = Graph.of(GRAPHS[name]()), np.random.default_rng(0)
    given = {"x": sample("test", slice(0, 1)).numpy()}
    expected = Probe(graph, graph.outputs)(given)
    normalize_layers(graph)
    sites = Placer(graph, find_layers(graph), fuses_outputs=True).place().sites
    factors, before = {}, Probe(graph, list(sites))(given)
    for tensor, site in sites.items():
        if Equalizer(graph, sites).can_equalize(tensor, site.axis):
            shape = before[tensor].shape[site.axis], *[1, 1] * (site.axis == 1)
            factors[tensor] = draw.uniform(0.1, 3, shape).astype(np.float32)
    assert len(factors) >= 4
    wanted = [*graph.outputs, *map(equalized_name, factors)]
    after = Probe(equalize(graph, factors, sites), wanted)(given)
    expected |= {equalized_name(k): before[k] / one for k, one in factors.items()}
    for tensor, value in expected.items():
        np.testing.assert_allclose(after[tensor], value, rtol=1e-3, atol=1e-3, err_msg=tensor)


@pytest.mark.parametrize(
    ("name", "tensor", "shape", "added"),
    [("mobile", "cr", (8, 1, 1), 0), ("mobile", "ah", (8, 1, 1), 1), ("transformer", "n", 12, 0)],
)
def test_factors_cost_a_node_only_where_they_cannot_fold(name, tensor, shape, added):
    graph = Graph.of(GRAPHS[name]())
    equalized = equalize(graph, {tensor: np.full(shape, 2, np.float32)})
    assert len(equalized.nodes) == len(graph.nodes) + added
    assert Equalizer(graph, ()).needs_no_mul(tensor, -1 if shape == 12 else 1) == (added == 0)


def test_a_residual_stream_is_equalized_with_no_node_and_the_same_function():
    graph, given = Graph.of(GRAPHS["residual"]()), {"x": sample("test", slice(0, 8)).numpy()}
    assert [one.tensors for one in find_streams(graph)] == [{"a", "ar", "p", "c", "s", "sr"}]
    sites = Placer(graph, find_layers(graph), fuses_outputs=True).place().sites
    before = observe(graph, sites, [given], Group())
    factors, predicted = stream_factors(graph, before, sites)
    equalized = equalize_streams(graph, factors)
    after = observe(equalized, sites, [given], Group())
    assert equalized.model().graph.node == graph.model().graph.node
    assert after["sr"].high.amax(0).std() < before["sr"].high.amax(0).std()
    for name in sites:
        torch.testing.assert_close(after[name][:3], predicted[name][:3], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(
        *(Probe(k, ["y"])(given)["y"] for k in (equalized, graph)), atol=1e-4
    )


def test_factors_do_not_fold_through_a_pooling_of_their_own_axis():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        maxout (float[1, 2, 3] x) => (float[1, 2, 3] y)
        <float[3, 3] a = {1, 2, 0, 0, 1, 3, 2, 0, 1}, float[3, 3] b = {1, 0, 2, 1, 1, 0, 0, 3, 1}> {
            h = MatMul(x, a)
            pooled = MaxPool<kernel_shape = [3], pads = [1, 1]>(h)
            y = MatMul(pooled, b)
        }""")
    graph = Graph.of(model)
    given = {"x": np.random.default_rng(0).normal(size=(1, 2, 3)).astype(np.float32)}
    expected = Probe(graph, ["y"])(given)["y"]
    equalized = equalize(graph, {"pooled": np.float32([0.1, 1, 10])}, ["pooled"])
    np.testing.assert_allclose(Probe(equalized, ["y"])(given)["y"], expected, rtol=1e-5)
