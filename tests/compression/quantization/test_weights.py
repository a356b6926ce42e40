"""The rows that layers are fitted on."""

import onnx
import pytest
import torch
from torch.nn import functional as F

from deepinv.compression.least_squares import Regression, sample_rows
from deepinv.compression.quantization.calibration import ActivationCache
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import find_layers, normalize_layers
from deepinv.compression.quantization.probe import Probe
from deepinv.distributed.group import Group
from tests.compression.quantization.graphs import GRAPHS, fitted, sample


@pytest.mark.parametrize("name", GRAPHS)
def test_each_layer_is_a_matrix_product_of_cached_activations(name):
    graph, asked = Graph.of(GRAPHS[name]()), []
    normalize_layers(graph)
    given = {"x": sample("test", slice(0, 1)).numpy()}
    cache = ActivationCache(graph, lambda start: asked.append(start) or given)
    for layer in (one for one in find_layers(graph) if not one.is_transposed):
        (x,) = cache.advance(graph.position(layer.node), layer.input, [0])
        y = Probe(graph, [layer.output])(given)[layer.output]
        patches, rows = sample_rows(
            layer.geometry(x.shape), *map(torch.from_numpy, (x, y)), count=9, seed=0
        )
        patches = F.pad(patches, (0, int(layer.bias_name is not None)), value=1.0)
        torch.testing.assert_close(patches @ layer.matrix().mT, rows, rtol=1e-4, atol=1e-4)
    assert asked == [0]


def test_a_wide_and_heavily_damped_refit_moves_only_the_bias():
    patches = F.pad(torch.randn(1, 50, 600, dtype=torch.float64), (0, 1), value=1.0)
    errors = torch.randn(1, 50, 2, dtype=torch.float64) + 3
    fit = Regression(torch.zeros(1, 2, 601), with_bias=True)
    for rows in (slice(20), slice(20, 50)):
        fit.add(patches[:, rows], errors[:, rows])
    fit.finish(Group(), 0.01)
    off_diagonal = 1 - torch.eye(601)
    torch.testing.assert_close(fit.gram * off_diagonal, patches.mT @ patches * off_diagonal)
    expected = F.pad(errors.mean(1)[..., None], (600, 0))
    torch.testing.assert_close(fit.solution(1e6), expected, rtol=0, atol=1e-3)


def test_four_bit_linear_layers_take_less_of_their_inputs_range():
    def spread(bits):
        """Of the gains of LayerNorm, which equalisation evens out at the weights' expense."""
        graph = Graph.of(onnx.load_from_string(fitted("transformer", bits).file))
        norm = next(one for one in graph.nodes if one.op_type == "LayerNormalization")
        gains = graph.constant(norm.inputs[1])
        return gains.max() / gains.min()

    assert 1.3 * spread(8) < spread(4)
