"""Modules with an unusual evaluation mode, or with statistics that say nothing."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import deepinv
from deepinv.models import fashion
from tests.commands import no_exports, saved_images, train
from tests.reference import close

FED = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD, "progress": False}


def teacher():
    return fashion.teacher()


class Unreturning(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)


def test_a_train_method_that_returns_nothing_inverts_alike():
    model = teacher()
    model.register_forward_hook(lambda *_: None)  # so that its copy is checked
    expected = deepinv.invert(nn.Sequential(model), 2, **FED, steps=2)[0]
    outer = Unreturning(model)
    close(deepinv.invert(outer, 2, **FED, steps=2)[0], expected, 0)
    assert outer.training


def test_a_train_method_that_returns_nothing_is_pruned_alike():
    short = {"images": torch.rand(8, 1, 28, 28), "steps": 1, "batch_size": 8, "eval_holdout": 0}
    with no_exports():
        plain, unusual = (
            deepinv.prune(kind(teacher()), **FED, **short).model
            for kind in (nn.Sequential, Unreturning)
        )
    close(unusual(short["images"]), plain(short["images"]), 0)


def test_the_module_of_an_exported_program_is_refused():
    program = torch.export.export(nn.Conv2d(1, 2, 28), (torch.rand(2, 1, 28, 28),)).module()
    with pytest.raises(ValueError, match=r"^model: .*torch\.export.*eager"):
        deepinv.quantize(program, **FED)
    with pytest.raises(ValueError, match=r"^student: .*torch\.export.*eager"):
        deepinv.distill(teacher(), nn.Sequential(program, nn.Flatten()), **FED)


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.after = nn.Identity()

    def forward(self, x):
        return self.after(F.dropout(x, 0.2))


@pytest.mark.parametrize("job", [deepinv.quantize, deepinv.prune])
def test_dropout_in_evaluation_mode_is_named(job):
    with pytest.raises(ValueError, match=r"^model .*layer '1' \(Forgetful\) draws random numbers"):
        job(nn.Sequential(teacher(), Forgetful()), **FED)


def test_a_student_with_dropout_in_evaluation_mode_is_refused_before_its_training():
    with pytest.raises(ValueError, match=r"^student .*draws random numbers"):
        deepinv.distill(teacher(), nn.Sequential(teacher(), Forgetful()), **FED)


class Affine(nn.Module):
    """What a BatchNorm computes whose statistics are 0 and 1."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x):
        zeros = torch.zeros_like(self.bias)
        return F.batch_norm(x, zeros, zeros + 1, self.weight, self.bias, eps=self.eps)


def with_blank_statistics(has_batchnorm=True):
    """The teacher's own function, with its statistics moved into its weights."""
    model = teacher()
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.weight.data *= (norm.running_var + norm.eps).rsqrt()
            norm.bias.data -= norm.running_mean * norm.weight.data
            norm.reset_running_stats()
            if not has_batchnorm:
                model.set_submodule(name, Affine(norm))
    return model


def test_blank_statistics_count_as_none_in_python():
    found, expected = (
        deepinv.invert(with_blank_statistics(has_batchnorm), 2, **FED, steps=3)[0]
        for has_batchnorm in (True, False)
    )
    close(found, expected, 1e-5)


def test_blank_statistics_count_as_none_on_the_command_line(tmp_path):
    job = ["task=invert", "task.images=2", "task.steps=3", "model=custom"]
    job += [f"model.factory={__name__}:with_blank_statistics", "model.input_size=[1,28,28]"]
    job += ["model.mean=[0.286]", "model.std=[0.353]"]
    train(tmp_path / "blank", *job)
    train(tmp_path / "none", *job, "+model.options.has_batchnorm=false")
    assert torch.equal(saved_images(tmp_path / "blank")[0], saved_images(tmp_path / "none")[0])


def test_a_prior_with_blank_statistics_is_refused():
    with pytest.raises(ValueError, match=r"prior: .*lends nothing"):
        deepinv.run("invert", teacher(), **FED, prior=with_blank_statistics())


def test_drawn_images_are_not_refined_towards_blank_statistics():
    found, expected = (
        deepinv.calibrate(
            with_blank_statistics(has_batchnorm), 4, **FED, synthesis="drawn", steps=3
        )
        for has_batchnorm in (True, False)
    )
    assert found.summary["image_source"].endswith("refined on the model's classes")
    close(found.images, expected.images, 1e-4)
