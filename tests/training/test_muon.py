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
    middle = left.T @ orthogonalized(torch.stack((1e-3 * matrix, matrix.cos())))[0] @ right.T
    close(middle, middle.diagonal().diag(), 1e-10)
    assert 0.6 < middle.diagonal().min() <= middle.diagonal().max() < 1.25


def by_singular_values(matrix):
    """The iteration, as a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_hidden_matrices_get_muon_and_the_rest_adamw(layout):
    """Three of the matrices have one shape, and one of those has no gradient in one step."""
    convolutions = nn.Conv2d(2, 8, 2), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, groups=8)
    head = nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 11), nn.Linear(11, 3)
    model = trained(nn.Sequential(*convolutions, *head)).to(memory_format=layout)
    twin = copy.deepcopy(model)
    optimizer = MuonAdamW(model, 0.01, 0.5, cpu_context("fp64").precision)
    momenta = {twin[index].weight: 0 for index in (0, 1, 4, 5)}
    sizes = {w: torch.linalg.svdvals(w.data.flatten(1)).square().mean().sqrt() for w in momenta}
    rest = [weight for weight in twin.parameters() if weight not in momenta]
    reference = torch.optim.AdamW(rest, 0.01, weight_decay=0.5)
    for step in range(3):
        for network in (model, twin):
            network.zero_grad()
            network(randn(20, 2, 2, 2, seed=step)).square().sum().backward()
            if step == 1:
                network[1].weight.grad = None
        optimizer.step(), reference.step()
        for weight in momenta:
            if weight.grad is not None:
                momenta[weight] = 0.9 * momenta[weight] + weight.grad
                update = by_singular_values((weight.grad + 0.9 * momenta[weight]).flatten(1))
                weight.data = 0.995 * weight.data - 0.04 * sizes[weight] * update.view_as(weight)
    close(model.state_dict(), twin.state_dict(), 1e-8)
