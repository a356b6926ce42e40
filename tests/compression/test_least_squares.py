"""The least squares of one layer."""

import pytest
import torch

from deepinv.compression.least_squares import Regression
from deepinv.distributed.group import Group
from tests.reference import close, randn


def check_regression(count):
    group = Group.of()
    x, y, start = randn(2, count, 3), randn(2, count, 4, seed=1), randn(2, 4, 3, seed=2)
    fit = Regression(start, with_bias=False)
    for row in range(count)[group.shard(count)]:
        fit.add(x[:, row, None], (y - x @ start.mT)[:, row, None])
    fit.finish(group, 0.1)
    energy = x.square().sum(1)
    prior = torch.diag_embed(((energy + 0.1 * energy.mean()) * 1.0001 - energy).sqrt())
    stacked = torch.cat((x, prior), 1), torch.cat((y, prior @ start.mT), 1)
    close(fit.solution(), torch.linalg.lstsq(*stacked).solution.mT)


@pytest.mark.parametrize("count", [2, 7])
def test_a_regression_is_ridge_least_squares_on_any_ranks(ranks, count):
    check_regression(count)
    ranks.run(check_regression, count)
