"""Feature distillation."""

import torch
from torch import nn

from deepinv.compression.distillation.feature_loss import FeatureLoss
from tests.reference import close, randn, trained


def test_the_feature_error_and_its_gradient():
    teacher = trained(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3)))
    student = trained(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), seed=1)
    x, errors = randn(5, 2), []
    with FeatureLoss(teacher, student, {"1": [0, 3]}).record(errors):
        teacher(x), student(x)
    target = teacher[0](x)[:, [0, 3]]
    expected = (student[0](x) - target).square().sum(1) / target.square().sum(1)
    close(errors, [expected], 1e-8)
    close(
        *(torch.autograd.grad(one.sum(), student[0].weight) for one in (errors[0], expected)), 1e-8
    )
