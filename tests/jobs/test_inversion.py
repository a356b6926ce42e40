"""``deepinv.invert``."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import deepinv
from deepinv.distributed.group import Group
from deepinv.evaluation.class_metrics import ClassMetrics
from deepinv.models.image_model import ImageModel
from tests import reference
from tests.commands import (
    ROOT,
)
from tests.reference import close
from tests.terms import brightness

FED = {"input_size": (2, 6, 9), "mean": [0.4, 0.5], "std": 0.25, "steps": 3}


def check_library(count):
    model = reference.network()
    alone = deepinv.invert(model, count, **FED, batch_size=4, sync=False)
    wrapped = nn.parallel.DistributedDataParallel(model)
    close(deepinv.invert(wrapped, count, **FED, batch_size=4), alone, 1e-8)


@pytest.mark.parametrize("count", [1, 7, 43])
def test_the_library_returns_the_whole_set_on_every_rank(ranks, count):
    ranks.run(check_library, count)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_library_leaves_everything_as_it_was(mode):
    model = reference.network().train()
    model[0].requires_grad_(False)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with mode():
        images, labels = deepinv.invert(model, 5, **FED, classes=[2, 0], precision="fp32")
    assert (images.shape, labels.tolist()) == ((5, 2, 6, 9), [2, 0, 2, 0, 2])
    assert 0 <= images.min() < images.max() <= 1
    close(model.state_dict(), before.state_dict(), 0)
    close(torch.get_rng_state(), state, 0)
    assert all(layer.training and not layer._forward_pre_hooks for layer in model.modules())
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        assert (ours.requires_grad, ours.grad, ours.dtype) == (
            theirs.requires_grad,
            None,
            theirs.dtype,
        )


class Rigid(nn.Module):
    """Takes one size and one memory format, and no empty batch."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4))
        self.head = nn.Linear(4 * 25 * 25, 2)

    def forward(self, x):
        return {"logits": self.head(self.body(x).view(len(x), -1))}


def check_rigid():
    model, fed = reference.trained(Rigid()), {**FED, "input_size": (3, 200, 200), "mean": 0.5}
    close(deepinv.invert(model, 2, **fed), deepinv.invert(model, 2, **fed, sync=False), 1e-8)


def test_a_model_that_takes_only_its_own_size(ranks):
    ranks.run(check_rigid)


class Squeezing(nn.Sequential):
    def forward(self, x):
        return self[-1](input=nn.Sequential(*list(self)[:-1])(x).squeeze())


@pytest.mark.parametrize("habit", ["softmax", "squeeze", "method", "closure"])
def test_habits_of_models_change_nothing(habit):
    model = reference.network().train()
    expected, before = deepinv.invert(model, 3, **FED), copy.deepcopy(model.state_dict())
    if habit == "softmax":
        model.append(nn.Softmax(1))
    elif habit == "squeeze":
        model = Squeezing(*model)
    else:
        forward = model.forward
        model.forward = forward if habit == "method" else lambda x: forward(x)
    close(deepinv.invert(model, 3, **FED, micro_batch=2), expected, 1e-7)
    close(model.state_dict(), before, 0)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_judge_takes_a_head_that_is_called_by_keyword():
    model, x = reference.network().eval(), reference.randn(4, 2, 6, 9)
    judges = [
        ClassMetrics(ImageModel(one, (2, 6, 9), [0.0], [1.0], "abc"))
        for one in (model, Squeezing(*model))
    ]
    for judge in judges:
        judge.add(x, torch.tensor([0, 0, 1, 1]))
    assert judges[0].compute(Group()) == judges[1].compute(Group())


def test_the_library_warns_of_an_untrained_model():
    model = nn.Sequential(nn.Conv2d(2, 2, (6, 9)), nn.BatchNorm2d(2), nn.Flatten())
    with pytest.warns(UserWarning, match="still 0 and 1"):
        deepinv.invert(model, 2, **FED)


def test_the_library_takes_terms_and_targets():
    model = reference.network().eval()
    plain = deepinv.invert(model, 4, **FED)[0]
    assert (
        deepinv.invert(model, 4, **FED, terms={"dark": (1e3, brightness)})[0].mean() < plain.mean()
    )
    assert not torch.equal(deepinv.invert(model, 4, **FED, terms={"class": 0})[0], plain)
    moved = copy.deepcopy(model)
    moved[4].running_mean += 1
    targets = {"4": deepinv.Moments(1, moved[4].running_mean, moved[4].running_var)}
    aimed = deepinv.invert(model, 4, **FED, targets=targets, terms={"class": 0})
    close(aimed, deepinv.invert(moved, 4, **FED, terms={"class": 0}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": 0}, "count=0"),
        ({"std": [1, 0]}, "std.1=0"),
        ({"mean": [0, 0, 0]}, "3 values"),
        ({"input_size": (3, 6, 9), "mean": 0}, "cannot take"),
        ({"classes": [3]}, "^classes has 3"),
        ({"precision": "half"}, "precision=half"),
        ({"terms": {"tv": 1}}, "total_variation"),
        ({"model": nn.Flatten(), "output": "raw"}, "neither BatchNorm statistics nor classes"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        deepinv.invert(**{"model": reference.network(), "count": 2, **FED, **changes})


def test_importing_the_library_loads_no_application():
    heavy = {"hydra", "omegaconf", "wandb", "timm", "transformers", "matplotlib", "onnx"}
    code = f"import sys, deepinv; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
