"""Quantizing ONNX graphs."""

import copy

import pytest
from torch import nn
from torch.nn import functional as F

from deepinv.compression.least_squares.views import Views
from deepinv.compression.quantization import qdq
from deepinv.compression.quantization.activation_cache import ActivationCache
from deepinv.compression.quantization.weights import find_layers
from deepinv.distributed.group import Group
from deepinv.models.onnx_export import OnnxModule, export_graph
from tests.jobs import cpu_context, views
from tests.reference import close, randn, relative_error, trained


class Awkward(nn.Module):
    """Uneven padding, groups, a dead filter, a layer used twice, tokens, and odd operators."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 8, (3, 2), (2, 1), (1, 0)), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False)
        self.twice, self.up = nn.Conv2d(8, 8, 1, groups=2), nn.ConvTranspose2d(8, 6, 2, 2)
        self.tokens, self.head = nn.Linear(6, 7), nn.Linear(7, 3)

    def forward(self, x):
        x = self.depthwise(F.silu(self.norm(self.stem(x))))
        x = self.up(x + self.twice(self.twice(x).relu()))
        return self.head(self.tokens(x.flatten(2).mT).erf().mean(1))


@pytest.fixture(scope="module")
def awkward():
    model = trained(Awkward()).float().eval().requires_grad_(False)
    model.norm.weight[0], model.norm.bias[0] = 1e-12, 2
    images = randn(64, 2, 7, 9).float()
    return model, export_graph(model, images[:3]), images


def test_the_layers_of_a_graph_are_matrix_products(awkward):
    _, graph, images = copy.deepcopy(awkward)
    layers = list(find_layers(graph))
    assert [layer.node.op_type for layer in layers] == ["Conv"] * 4 + ["MatMul", "Gemm"]
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    stream = ActivationCache(graph, views(images))
    for layer in layers:
        ((x, y),) = stream.through(layer.node.output[0], 1)
        patches = layer.geometry.patches(x, layer.bias is not None)
        close(patches @ layer.matrix().mT, layer.geometry.rows(y), 1e-4)
    close(y, awkward[0](images), 1e-4)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.02), (4, 0.1)])
def test_an_awkward_model(awkward, tmp_path, bits, limit):
    model, graph, images = awkward
    result = qdq.quantize(
        graph,
        bits,
        Views(lambda part: images[part.start % 64 :][:16], 16, Group()),
        [images],
        cpu_context().world,
    )
    assert list(result.bits.values()) == [8, bits, bits, bits, bits, 8]
    assert {"Erf", "Sigmoid"} <= set(result.in_float.values())
    assert not {"Conv", "ConvTranspose", "Gemm", "MatMul"} & set(result.in_float.values())
    fresh = randn(43, 2, 7, 9, seed=1).float()
    assert qdq.check(result, fresh, model(fresh)) < limit
    assert relative_error(OnnxModule(result.file)(fresh), model(fresh)) < limit
