"""The least-squares head at the end of a distillation."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from deepinv.compression.distillation import head_refit
from deepinv.compression.distillation.head_refit import find_head, refit_head
from deepinv.distributed.group import Group
from tests.commands import SMALL, train
from tests.reference import close, randn, trained
from tests.resuming import cut_off, results


def student(*tail, bias=True):
    body = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.5)
    return trained(nn.Sequential(*body, nn.Linear(4, 3, bias), *tail)).double().train()


def check_refit(bias, size):
    group, model = Group.of(), student(bias=bias)
    images, logits = randn(20 * size, 5), randn(20 * size, 3, seed=1)
    features = F.pad(model.eval()[:-1](images), (0, int(bias)), value=1.0).detach()
    before = {k: v.clone() for k, v in model[:-1].state_dict().items()}
    start = torch.cat([one.detach().view(3, -1) for one in model[-1].parameters()], 1)
    shard = group.shard(size)
    pairs = zip(images.split(size), logits.split(size), strict=True)
    refit_head(model.train(), model[-1], ((x[shard], y[shard]) for x, y in pairs), group)
    assert model[3].training and model[-1].weight.requires_grad
    close(model[:-1].state_dict(), before, 0)
    energy = features.square().sum(0)
    held = energy + 1e-4 * energy[:4].mean() * (torch.arange(len(energy)) < 4)
    prior = (held * 1.0001 - energy).sqrt().diag()
    stacked = torch.cat((features, prior)), torch.cat((logits, prior @ start.T))
    close(model.eval()(images), features @ torch.linalg.lstsq(*stacked).solution)


@pytest.mark.parametrize(("bias", "size"), [(True, 7), (False, 3)])
def test_the_head_is_the_ridge_solution_on_any_ranks(ranks, bias, size):
    check_refit(bias, size)
    ranks.run(check_refit, bias, size)


def test_only_a_free_layer_that_gives_the_output_is_a_head():
    example, plain, fixed, twice = randn(2, 5), student(), student(), nn.Linear(3, 3)
    fixed[-1].requires_grad_(False)
    computed = student(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))
    assert find_head(plain, example) is plain[-1]
    for model in (fixed, computed, student(twice, twice), student(nn.Hardswish(inplace=True))):
        assert find_head(model, example) is None


def test_a_job_refits_the_head_once_and_no_short_job_does(tmp_path):
    train(tmp_path / "short", *SMALL)
    with mock.patch.multiple(head_refit, _ROWS_PER_WEIGHT=1, _MAX_SHARE_OF_STEPS=100):
        train(tmp_path / "whole", *SMALL)
        while not cut_off(tmp_path / "resumed", SMALL, saves=2):
            pass
    assert results(tmp_path / "resumed") == results(tmp_path / "whole")
    short, whole = (load_file(tmp_path / k / "student.safetensors") for k in ("short", "whole"))
    changed = [name for name in short if not torch.equal(short[name], whole[name])]
    assert sorted(whole[name].shape[0] for name in changed) == [10, 10]
