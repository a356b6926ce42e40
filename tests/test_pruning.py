"""``student=pruned``, and the least squares underneath."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import deepinv
from deepinv.distillation.features import Features
from deepinv.distributed.group import Group
from deepinv.fitting.regression import Regression
from deepinv.models import fashion
from deepinv.models.classifier import Classifier
from deepinv.pruning import layers
from deepinv.pruning.bundles import find_bundles
from deepinv.pruning.pruner import Pruner
from deepinv.pruning.ranking import Reader
from deepinv.runtime.costs import count_macs
from tests.jobs import SMALL, metrics, shared_figures, summary, train, views
from tests.reference import close, randn, relative_error, trained

PRUNED = [*SMALL, "student=pruned", "task.images=10"]


def stage(inputs, outputs, kernel=3, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Joined(nn.Module):
    """A stem, a block of two layers, and a head, joined in one of many ways."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.first = kind, stage(2, 8), stage(8, 12)
        self.middle = {
            "depthwise": stage(12, 12, groups=12),
            "shuffle": nn.ChannelShuffle(2),
            "groupnorm": nn.GroupNorm(1, 12),
        }.get(kind, nn.Identity())
        self.second = stage(12, 16 if kind == "padded" else 8, 1)
        self.head = nn.Linear({"padded": 16, "concat": 16, "flatten": 32}.get(kind, 8), 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.second(self.middle(self.first(x)))
        if self.kind == "concat":
            y = torch.cat((x, y), 1)
        elif self.kind != "flatten":
            y = y + (F.pad(x, (0, 0, 0, 0, 4, 4)) if self.kind == "padded" else x)
        return self.head(F.adaptive_avg_pool2d(y, 2 if self.kind == "flatten" else 1).flatten(1))


def classifier(kind):
    return Classifier(trained(Joined(kind)), (2, 6, 6), [0.0], [1.0], "abc").double().eval()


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
    close(
        layers.patches(layer, x) @ shape.matrix(layer.weight, layer.bias).mT, shape.rows(layer(x))
    )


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


def test_the_cost_of_a_channel_is_what_a_refit_cannot_recover():
    x, weights = randn(50, 8) @ randn(8, 8, seed=1), randn(3, 8, seed=2)
    reader = Reader(weights, x.T @ x, kernel=2)

    def miss(channels):
        rest = x[:, [column for column in range(8) if column // 2 not in channels]]
        return (
            (rest @ torch.linalg.lstsq(rest, x @ weights.T).solution - x @ weights.T).square().sum()
        )

    close(reader.costs(torch.arange(4)[:, None]), torch.stack([miss([i]) for i in range(4)]), 1e-7)
    reader.drop(torch.tensor([[1]]))
    close(reader.costs(torch.tensor([[0, 3]]))[0], miss([0, 1, 3]) - miss([1]), 1e-7)


@pytest.mark.parametrize(
    ("kind", "readers"),
    [
        ("residual", [["first.0", "head"], ["second.0"]]),
        ("depthwise", [["first.0", "head"], ["second.0"]]),
        ("concat", [["first.0", "head"], ["second.0"], ["head"]]),
        ("flatten", [["first.0"], ["second.0"], ["head"]]),
        ("padded", [["second.0"]]),
        ("shuffle", [["first.0", "head"]]),
        ("groupnorm", [["first.0", "head"]]),
    ],
)
def test_only_channels_that_can_go_are_cut(kind, readers):
    teacher, images = classifier(kind), randn(200, 2, 6, 6)
    traced = layers.trace(teacher, teacher.network, images[:2])
    assert [sorted(one.readers) for one in find_bundles(teacher, traced, images[:2])] == readers
    student = copy.deepcopy(teacher)
    Pruner(teacher, 0.3, images[:2]).prune(student, views(images))
    assert 0.58 < count_macs(student, images) / count_macs(teacher, images) <= 0.7
    assert relative_error(student(images), teacher(images)) < 0.25


def test_channels_that_repeat_others_go_first_and_cost_nothing():
    teacher, images = classifier("padded"), randn(200, 2, 6, 6)
    for tensor in teacher.network.first.state_dict().values():
        if tensor.ndim:
            tensor[6:] = tensor[:6]
    student = copy.deepcopy(teacher)
    plan = Pruner(teacher, 0.4, images[:2]).prune(student, views(images))
    assert len(plan["first.0"]["out"]) == 6
    assert relative_error(student(images), teacher(images)) < 0.02


def test_the_feature_error_and_its_gradient():
    teacher = trained(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3)))
    student = trained(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), seed=1)
    x, errors = randn(5, 2), []
    with Features(teacher, student, {"1": [0, 3]}).record(errors):
        teacher(x), student(x)
    target = teacher[0](x)[:, [0, 3]]
    expected = (student[0](x) - target).square().sum(1) / target.square().sum(1)
    close(errors, [expected], 1e-8)
    close(
        *(torch.autograd.grad(one.sum(), student[0].weight) for one in (errors[0], expected)), 1e-8
    )


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    train(folder, *PRUNED, "precision=fp64", "jvp.kind=match", export=True)
    return folder


def test_three_ranks_prune_like_one(ranks, pruned, tmp_path):
    ranks.run(train, tmp_path, *PRUNED, "precision=fp64", "jvp.kind=match")
    close(shared_figures(tmp_path), shared_figures(pruned), 1e-6)
    close(*(load_file(run / "student.safetensors") for run in (tmp_path, pruned)), 1e-5)


def test_the_pruned_student_is_smaller_and_loads(pruned):
    figures, original = summary(pruned), fashion.build("teacher")
    assert 0.67 < figures["macs"] / figures["teacher_macs"] <= 0.7
    assert min(figures["latency_ms"], figures["teacher_latency_ms"]) > 0
    assert metrics(pruned)[0]["loss/features"] > 0
    before = copy.deepcopy(original.state_dict())
    student = deepinv.load_pruned(
        nn.DataParallel(original.network), f"{pruned}/student.safetensors"
    )
    close(original.state_dict(), before, 0)
    assert sum(weight.numel() for weight in student.parameters()) == figures["parameters"]
    images, program = torch.rand(5, 1, 28, 28), torch.export.load(pruned / "student.pt2").module()
    close(student((images - original.mean) / original.std), program(images), 1e-4)


def test_a_pruned_model_can_be_pruned_again(pruned, tmp_path):
    train(tmp_path, *PRUNED, f"model.weights={pruned}/student.safetensors")
    assert summary(tmp_path)["teacher_macs"] == summary(pruned)["macs"]
    twice = deepinv.load_pruned(fashion.build("teacher").network, tmp_path / "student.safetensors")
    assert count_macs(twice, torch.rand(1, 1, 28, 28)) == summary(tmp_path)["macs"]


class Auxiliary(nn.Sequential):
    def __init__(self):
        super().__init__(trained(fashion.build("teacher").network), nn.Linear(10, 10))

    def forward(self, x):
        return (logits := self[0](x)), self[1](logits)


def test_a_head_that_gets_no_gradient_on_several_ranks(ranks, tmp_path):
    model = ["model.source=custom", "model.factory=tests.test_pruning:Auxiliary"]
    model += ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    ranks.run(train, tmp_path, *PRUNED, *model)
    assert len(metrics(tmp_path)) == 4


def test_a_plan_for_another_model_is_named(pruned, tmp_path):
    with pytest.raises(ValueError, match=r"student\.safetensors does not fit"):
        deepinv.load_pruned(Joined("residual"), pruned / "student.safetensors")
    save_file({"a": torch.zeros(1)}, tmp_path / "b.safetensors", {"channel_plans": "{"})
    with pytest.raises(ValueError, match=r"channel plan in .*b\.safetensors"):
        deepinv.load_pruned(Joined("residual"), tmp_path / "b.safetensors")


def test_pruning_keeps_more_with_synthetic_images_than_with_noise(tmp_path):
    short = ["task.images=64", "synthesis.steps=30", "task.steps=20", "student.ratio=0.5"]
    train(tmp_path, "student=pruned", *short, "controls=true")
    scores = {name: one["accuracy"] for name, one in summary(tmp_path)["controls"].items()}
    assert min(scores["synthetic"], scores["real"]) > max(78, scores["noise"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("student=pruned student.ratio=0.999", r"student.ratio=0.999: at most 0\.9\d+ of"),
        ("student=pruned student.ratio=30", "student.ratio=30: .*less than 1"),
        ("student=pruned student.ratio=0", "student.ratio=0: .*greater than 0"),
        ("student=pruned student.name=resnet18", "takes only a ratio"),
        ("student.ratio=0.3", "student.ratio=0.3 is for student=pruned"),
    ],
)
def test_a_bad_setting(refused, changes, message):
    refused(message, *changes.split())
