"""Students as users bring them: trained, fed in BGR, or with another output in train mode."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import deepinv
from tests import tiny
from tests.commands import metrics, no_exports, planned, train
from tests.reference import close, randn, trained

IMAGES = torch.rand(8, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHORT = {"input_size": (3, 4, 4), "mean": [0.2, 0.4, 0.6], "std": 0.25, "images": IMAGES}
SHORT |= {"steps": 3, "batch_size": 4, "eval_holdout": 0, "progress": False}
TOKEN = ["task.steps=2", "task.batch_size=4", "synthesis.steps=1", "synthesis.batch_size=2"]


def network(seed, last=None, always=True):
    class Network(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return last(y) if last and (always or not self.training) else y

    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3)
    return trained(Network(*layers), seed=seed).eval()


@no_exports()
@pytest.mark.parametrize(
    ("output", "last"),
    [("classification", lambda y: y.softmax(1)), ("raw", lambda y: (y.exp(), y))],
)
def test_a_student_learns_the_output_of_its_evaluation_mode(output, last):
    found = [
        deepinv.distill(network(0, last), network(1, last, always), **SHORT, output=output).model
        for always in (True, False)
    ]
    close(found[0].state_dict(), found[1].state_dict(), 0)
    assert not torch.equal(found[1].network[1].running_mean, network(1)[1].running_mean)


@no_exports()
def test_a_student_takes_its_teachers_order_of_channels():
    result = deepinv.distill(network(0), network(1), **SHORT, channel_order="bgr")
    fed = (IMAGES.flip(1) - torch.tensor(SHORT["mean"]).view(3, 1, 1)) / 0.25
    close(result.model(IMAGES), result.model.network(fed))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class WithUntrainableTangent(Doubled):
    @staticmethod
    def jvp(ctx, tangent):
        return torch.special.zeta(tangent.abs() + 2, 1)


def warped(y):
    grid = y[:, None, :, None].tanh().expand(-1, 1, 3, 2)
    return F.grid_sample(y[:, None, None], grid, align_corners=False).flatten(1)


@no_exports()
@pytest.mark.parametrize(
    ("teacher", "student", "kind"),
    [
        (None, warped, "norm"),
        (None, Doubled.apply, "norm"),
        (None, WithUntrainableTangent.apply, "norm"),
        (Doubled.apply, None, "match"),
    ],
)
def test_a_penalty_that_cannot_be_differentiated_is_left_out(teacher, student, kind):
    found, expected = (
        deepinv.distill(network(0, teacher), network(1, student), **SHORT, jvp_kind=one)
        for one in (kind, "none")
    )
    close(found.model.state_dict(), expected.model.state_dict(), 0)
    (said,) = set(found.summary["warnings"]) - set(expected.summary["warnings"])
    assert "trains without the jvp penalty, as with jvp_kind=none" in said


def shifted_teacher():
    model = tiny.teacher()
    model[-1].bias.data += 9 * randn(10).float()
    return model


def test_weights_that_a_factory_loads_are_kept_and_get_a_gentler_rate(tmp_path, capsys):
    own = "student=custom", f"student.factory={__name__}:shifted_teacher", "task.effort=2"
    train(tmp_path / "a", *tiny.TEACHER, *TOKEN, *own)
    output, warnings = capsys.readouterr()
    assert " lr=0.001 " in output
    assert warnings == "warning: task.effort=2.0: not used with task.steps=2\n"
    train(tmp_path / "b", *tiny.TEACHER, *TOKEN, *own, "task.inherit=false")
    assert metrics(tmp_path / "a")[0]["loss"] == metrics(tmp_path / "b")[0]["loss"]


def test_the_head_start_is_no_more_than_the_pool_holds(tmp_path):
    pool = "task.steps=6", "synthesis.every=1", "task.head_start=1", "task.pool_size=4"
    task = (plan := planned(*tiny.TEACHER, *TOKEN, *pool, "synthesis.warmup_rounds=0")).task
    schedule = task.pool_schedule(plan)
    assert [schedule.made_before(step) for step in range(6)] == [2, 3, 4, 5, 6, 6]
