"""Muon, against a singular value decomposition and PyTorch's AdamW."""

import copy

import pytest
import torch
from torch import nn

from deepinv.training.muon import MuonAdamW, orthogonalized
from tests.commands import cpu_context
from tests.reference import close, randn, trained


@pytest.mark.parametrize("shape", [(4, 9), (30, 7), (1, 5)])
def test_singular_values_come_near_one_and_their_vectors_stay(shape):
    matrix = randn(*shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalized(1e-3 * matrix) @ right.T
    close(middle, middle.diagonal().diag(), 1e-10)
    assert 0.6 < middle.diagonal().min() <= middle.diagonal().max() < 1.25


def test_hidden_matrices_get_muon_and_the_rest_adamw():
    layers = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1, groups=4), nn.Flatten(), nn.Linear(4, 3)
    model = trained(nn.Sequential(*layers)).to(memory_format=torch.channels_last)
    twin, momentum = copy.deepcopy(model), 0
    optimizer = MuonAdamW(model, 0.1, 0.5, cpu_context("fp64").precision)
    matrix, *rest = twin.parameters()
    reference = torch.optim.AdamW(rest, 0.1, weight_decay=0.5)
    size = torch.linalg.svdvals(matrix.detach().flatten(1)).square().mean().sqrt()
    for step in range(3):
        for one in (model, twin):
            one.zero_grad()
            one(randn(5, 2, 3, 3, seed=step)).square().sum().backward()
        optimizer.step(), reference.step()
        momentum = 0.9 * momentum + matrix.grad
        update = orthogonalized((matrix.grad + 0.9 * momentum).flatten(1)).view(matrix.shape)
        matrix.data = 0.95 * matrix.data - 0.1 * 4 * size * update
    close(model.state_dict(), twin.state_dict(), 1e-8)
