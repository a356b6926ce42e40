"""Feature hints and inherited weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.compression.distillation.feature_maps import as_map, last_maps
from deepinv.compression.distillation.hints import HintLoss
from deepinv.compression.distillation.inheritance import inherit_weights
from deepinv.compression.distillation.loss import DistillationLoss
from deepinv.distributed.group import Group
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import apply_plan
from tests.reference import close, randn, trained


def network(*widths, size=(2, 16, 16), classes="abc", seed=0):
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU(True))
        for a, b in zip((2, *widths), widths, strict=False)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 3)
    layers = trained(nn.Sequential(*stages, *head), seed=seed)
    return ImageModel(layers, size, [0.0], [1.0], classes).double().eval()


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [
        ((2, 512, 7, 7), (224, 224), (512, 7, 7)),
        ((2, 7, 7, 768), (224, 224), (768, 7, 7)),
        ((2, 197, 384), (224, 224), (384, 14, 14)),
        ((2, 33, 8), (64, 128), (8, 4, 8)),
        ((2, 768, 17, 17), (299, 299), (768, 17, 17)),
        ((2, 6, 197, 197), (224, 224), None),
        ((2, 729, 8), (384, 384), (8, 27, 27)),
        ((2, 84, 8400), (640, 640), None),
        ((2, 4, 1029), (224, 224), None),
        ((2, 1024, 1), (224, 224), None),
        ((2, 512, 1, 1), (32, 32), None),
        ((2, 10), (32, 32), None),
    ],
)
def test_feature_maps_are_known_by_their_shape(shape, size, expected):
    found = as_map(torch.zeros(shape), size)
    assert (found if found is None else found.shape[1:]) == expected


def test_attention_and_very_wide_maps_give_no_hints():
    class Attention(nn.Module):
        def forward(self, x):
            return (x @ x.mT)[:, None]

    stem = nn.Conv2d(2, 4, 2, 2), nn.Conv2d(4, 5000, 2, 2), nn.Conv2d(5000, 16, 1, 2)
    layers = nn.Sequential(*stem, nn.Flatten(2), Attention(), nn.Flatten())  # of 16 tokens
    model = ImageModel(layers, (2, 16, 16), [0.0], [1.0], "abc")
    assert last_maps(model, torch.zeros(2, 2, 16, 16)) == {8: "0", 2: "2", 4: "3"}


def test_the_error_and_its_gradient_are_those_of_the_best_adapter():
    teacher, student, images = network(4, 5, 6), network(3, 2, seed=1), randn(9, 2, 16, 16)
    hints = HintLoss(teacher, student, images[:2], Group())
    assert hints.pairs == [("1", "1"), ("0", "0")]
    del hints.pairs[1]
    with hints.record():
        teacher(images), student(images)
    errors = hints.errors()
    x, y = (one.network[:2](images).permute(0, 2, 3, 1).flatten(0, 2) for one in (student, teacher))
    x = F.pad(x, (0, 1), value=1.0)
    ridge = 0.01 * x[:, :2].square().sum(0).mean() * torch.tensor([1.0, 1, 0]).diag()
    misses = x @ torch.linalg.solve(x.T @ x + ridge, x.T @ y).detach() - y
    expected = misses.view(9, -1).square().sum(1) / y.reshape(9, -1).square().sum(1)
    close(errors[0], expected, 1e-8)
    weight = student.network[0][0].weight
    close(*(torch.autograd.grad(one.sum(), weight) for one in (errors[0], expected)), 1e-8)


def test_adapters_are_fitted_on_every_third_batch_and_serve_the_others():
    teacher, student = network(4, 5, 6), network(3, 2, seed=1)
    hints = HintLoss(teacher, student, randn(2, 2, 16, 16), Group(), every=3)
    del hints.pairs[1]
    gram = cross = 0
    for step in range(5):
        images = randn(9, 2, 16, 16, seed=step)
        with hints.record():
            teacher(images), student(images)
        errors, _ = hints.errors(step=step)
        x, y = (
            model.network[:2](images).movedim(1, 3).flatten(0, 2) for model in (student, teacher)
        )
        x = F.pad(x, (0, 1), value=1.0)
        if step in (0, 3):
            gram, cross = 0.9**3 * gram + x.T @ x, 0.9**3 * cross + x.T @ y
        ridge = 0.01 * gram.diagonal()[:2].mean() * torch.tensor([1.0, 1, 0]).diag()
        misses = x @ torch.linalg.solve(gram + ridge, cross).detach() - y
        expected = misses.view(9, -1).square().sum(1) / y.reshape(9, -1).square().sum(1)
        close(errors, expected, 1e-8)
        weight = student.network[0][0].weight
        close(*(torch.autograd.grad(loss.sum(), weight) for loss in (errors, expected)), 1e-8)


@pytest.mark.parametrize("kind", ["norm", "match"])
def test_a_step_with_the_jvp_penalty_has_the_hints_of_a_plain_one(kind):
    teacher, student = network(4, 5, 6), network(3, 2, seed=1).train()
    images, found = randn(9, 2, 16, 16), []
    for tangent in (None, randn(9, 2, 16, 16, seed=1)):
        hints = HintLoss(teacher, student, images[:2], Group())
        guide = teacher.with_all_outputs()
        loss_fn = DistillationLoss(guide, student.outputs, Group(), 2.0, kind, 0.0, 1, hints, 5.0)
        loss, terms, _ = loss_fn(student.with_all_outputs(), images, tangent, 1 / 9)
        found.append((terms["features"], torch.autograd.grad(loss, list(student.parameters()))))
    assert found[0][0] > 0
    close(*found, 1e-9)


def test_the_penalty_and_its_gradient_are_those_of_a_finite_difference():
    teacher, student = network(4, 5, 6), network(3, 2, seed=1).train()
    images, tangent, step = randn(9, 2, 16, 16), randn(9, 2, 16, 16, seed=1), 1e-7
    hints = HintLoss(teacher, student, images[:2], Group())
    del hints.pairs[1]
    guide = teacher.with_all_outputs()
    loss_fn = DistillationLoss(guide, student.outputs, Group(), 2.0, "norm", 0.5, 1, hints, 5.0)
    with_penalty, terms, _ = loss_fn(student.with_all_outputs(), images, tangent, 1 / 9)
    plain = loss_fn(student.with_all_outputs(), images, None, 1 / 9)[0]

    def rows(model, x):
        return F.pad(model.network[:2](x).permute(0, 2, 3, 1).flatten(1, 2), (0, 1), value=1.0)

    def slope(function):
        return (function(images + step * tangent) - function(images - step * tangent)) / (2 * step)

    x, y = rows(student, images).flatten(0, 1).detach(), rows(teacher, images)[..., :-1].detach()
    ridge = 0.01 * x[:, :2].square().sum(0).mean() * torch.tensor([1.0, 1, 0]).diag()
    adapter = torch.linalg.solve(x.T @ x + ridge, x.T @ y.flatten(0, 1))
    added = slope(lambda x: rows(student, x) @ adapter).square().sum((1, 2)) / y.square().sum(
        (1, 2)
    )
    expected = 0.5 * (slope(student).square().sum(1) + 8 / 2 * 5.0 * added).mean()
    close(terms["jvp"], expected.detach(), 1e-5)
    weight = student.network[0][0].weight
    close(*(torch.autograd.grad(one, weight) for one in (with_penalty - plain, expected)), 1e-4)


def test_a_pruned_student_is_held_to_the_channels_that_it_kept():
    teacher, student, images = network(4, 4, 4), network(4, 4, 4), randn(3, 2, 16, 16)
    plan = {"1.0": {"out": [0]}, "1.1": {"out": [0]}, "2.0": {"in": [0], "out": [2]}}
    plan |= {"2.1": {"out": [2]}, "5": {"in": [2]}}
    apply_plan(student.network, plan)
    maps = HintLoss(teacher, student, images, Group(), plan)
    assert {k: v.tolist() for k, v in maps.channels.items()} == {"1": [1, 2, 3], "2": [0, 1, 3]}
    with maps.record():
        teacher(images), student(images)
    errors = maps.errors()
    x, y = student.network[:3](images), teacher.network[:3](images)[:, [0, 1, 3]]
    expected = (x - y).square().sum((1, 2, 3)) / y.square().sum((1, 2, 3))
    close(errors, (expected, torch.zeros_like(expected)), 1e-9)
    weight = student.network[2][0].weight
    close(*(torch.autograd.grad(one.sum(), weight) for one in (errors[0], expected)), 1e-8)


def test_a_student_inherits_the_layers_that_fit_unless_they_are_frozen():
    teacher, student = network(4, 5, 6).network, network(4, 7, 6, seed=1).network
    student[0][1].requires_grad_(False)
    assert sorted(inherit_weights(student, teacher)) == ["0.0", "2.1", "5"]
    close(student[2][1].running_var, teacher[2][1].running_var, 0)
    flat = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 9, 3)).double()
    assert inherit_weights(flat, teacher) == ["0", "1"]
    close(flat[0].weight, teacher[0][0].weight, 0)
