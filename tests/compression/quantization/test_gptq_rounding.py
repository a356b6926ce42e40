"""Second-order rounding."""

import random

import pytest
import torch

from deepinv.compression.quantization.gptq_rounding import choose_grid, round_weights
from tests.reference import close, randn


def slowly_rounded(matrix, gram, grid, count):
    """After each column, solve again for all that are still free."""
    order = gram.diagonal(dim1=1, dim2=2).sum(0)[:count].argsort(descending=True).tolist()
    result, free = matrix.clone(), list(range(matrix.shape[-1]))
    for done, column in enumerate(order, start=1):
        result[..., column, None] = grid.nearest(result[..., column, None])
        free.remove(column)
        pull = (matrix - result)[..., order[:done]] @ gram[:, order[:done]][:, :, free]
        result[..., free] = matrix[..., free] + pull @ gram[:, free][:, :, free].inverse()
    return result


@pytest.mark.parametrize("seed", range(8))
def test_rounding_is_the_slow_greedy_solution_and_beats_the_nearest(seed):
    draw = random.Random(seed)
    groups, count, bits = draw.randint(1, 3), [9, 140][seed % 2], draw.choice([4, 8])
    width = count + draw.randint(0, 1)
    x = randn(groups, 400, width, seed=seed) + 2 * randn(groups, 400, 1, seed=9)
    matrix, gram = randn(groups, 5, width, seed=seed + 1), x.mT @ x
    grid = choose_grid(matrix[..., :count], torch.ones(()), bits, torch.tensor(1e-12))
    rounded = round_weights(matrix, gram, grid, count)
    close(rounded, slowly_rounded(matrix, gram, grid, count), 1e-8)
    nearest = torch.cat((grid.nearest(matrix[..., :count]), matrix[..., count:]), -1)
    assert ((rounded - matrix) @ x.mT).norm() < ((nearest - matrix) @ x.mT).norm()
