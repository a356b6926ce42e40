"""A convolution as a matrix product."""

import random

import pytest
from torch import nn

from deepinv.compression.pruning import layers
from tests.reference import close, randn


@pytest.mark.parametrize("seed", range(20))
def test_patches_are_the_layer_as_a_matrix_product(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(0, 3), draw.choice([1, 2, 6])
    layer, x = nn.Linear(6, 12, bias=seed % 2), randn(2, 5, 6)
    if rank:
        kernel, stride, padding, dilation = (
            [draw.randint(1, 3) for _ in range(rank)] for _ in "abcd"
        )
        mode = draw.choice(["zeros", "reflect", "circular"])
        kind = getattr(nn, f"Conv{rank}d")
        layer = kind(6, 12, kernel, stride, padding, dilation, groups, seed % 2, mode)
        x = randn(2, 6, *(draw.randint(7, 9) for _ in range(rank)))
    shape = layers.geometry(layer.double())
    patches = shape.patches(x, with_bias=layer.bias is not None)
    close(patches @ shape.matrix(layer.weight, layer.bias).mT, shape.rows(layer(x)))
