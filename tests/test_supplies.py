"""Distillation from a folder, by the papers' recipes, and with controls."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from deepinv.data.idx import read_idx
from deepinv.models import fashion
from deepinv.runtime.draws import Draws
from deepinv.synthesis import terms
from deepinv.synthesis.generator import MetaWeights
from deepinv.tasks.controls import Controls
from tests import reference
from tests.jobs import (
    INVERT,
    SMALL,
    composed,
    cpu_context,
    metrics,
    shared_figures,
    summary,
    train,
    write_idx,
)
from tests.reference import close

FROM_FOLDER = ["task.steps=3", "task.batch_size=7", "synthesis=folder", "precision=fp64"]


def test_distilling_from_an_inversion(ranks, tmp_path, capsys):
    train(tmp_path / "made", *INVERT)
    train(tmp_path / "one", *FROM_FOLDER, f"synthesis.data={tmp_path}/made", report=True)
    ranks.run(train, tmp_path / "three", *FROM_FOLDER, f"synthesis.data={tmp_path}/made/images")
    assert not capsys.readouterr().err
    shutil.copytree(tmp_path / "made" / "images", tmp_path / "moved")
    train(tmp_path / "copy", *FROM_FOLDER, f"synthesis.data={tmp_path}/moved")
    assert "data-free only if" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train(tmp_path / "grid", *FROM_FOLDER, f"synthesis.data={tmp_path}/one")
    assert "run folder with no images" in capsys.readouterr().err
    for other in ("three", "copy"):
        close(shared_figures(tmp_path / other), shared_figures(tmp_path / "one"), 1e-8)


@pytest.mark.parametrize("name", ["fast_dfkd", "adaptive_deepinversion"])
def test_the_papers_recipes_on_any_world_size(ranks, tmp_path, name):
    overrides = [f"experiment={name}", *SMALL, "precision=fp64"]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides)
    close(shared_figures(tmp_path / "three"), shared_figures(tmp_path / "one"), 1e-7)


def test_meta_weights_move_towards_the_adapted_ones():
    weight = nn.Parameter(torch.zeros(3))
    meta = MetaWeights([weight], lr=0.1, precision=cpu_context().precision)
    weight.data, weight.grad = torch.tensor([2.0, -2.0, 2.0]), torch.tensor([0.0, 0.0, 5.0])
    meta.see_gradients()
    meta.learn_and_reset()
    close(weight.detach(), torch.tensor([0.1, -0.1, -0.1]), 1e-6)


def test_competition_is_one_minus_jensen_shannon():
    student, x = reference.network().eval(), reference.randn(5, 2, 4, 4).requires_grad_()
    logits = reference.network(1).eval()(x)
    values = terms.competition(student, 3)(terms.Batch(x, None, logits, None, None))
    p, q = (logits / 3).softmax(1), (student(x) / 3).softmax(1)
    expected = 1 - (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2
    close(values, expected)
    close(*(torch.autograd.grad(one.sum(), x, retain_graph=True) for one in (values, expected)))


def test_controls_repeat_the_job_and_leave_it_as_it_was(ranks, tmp_path, idx_folder):
    common = [*SMALL, "precision=fp64", f"eval.data={idx_folder}"]
    ranks.run(train, tmp_path / "all", *common, "controls=true")
    singles = {"synthetic": [], "noise": ["task.control=noise"]}
    singles["real"] = ["task.control=real", f"task.data={idx_folder}"]
    for name, overrides in singles.items():
        train(tmp_path / name, *common, *overrides)
        saved = tmp_path / "all" / ("" if name == "synthetic" else f"controls/{name}")
        close(*(load_file(run / "student.safetensors") for run in (saved, tmp_path / name)), 1e-6)
        expected = {"accuracy": summary(tmp_path / name)["accuracy"], "eval_images": 40}
        assert summary(tmp_path / "all")["controls"][name] == expected
    assert len(metrics(tmp_path / "all")) == 4


@pytest.mark.parametrize("overlap", [None, 0, 15])
def test_a_control_is_never_scored_on_its_own_images(idx_folder, overlap):
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    for name, values in (("images-idx3", images[:, 0]), ("labels-idx1", labels)):
        (path := idx_folder / f"train-{name}-ubyte.gz").unlink()
        if overlap is not None:
            write_idx(path, values[40 - overlap : 60].flip(0))
    config = composed("controls=true", f"eval.data={idx_folder}")
    controls = Controls.of(config, fashion.build("teacher"), cpu_context())
    count = len(controls.common.labels)
    assert (count, len(controls.held_out.labels)) == (20 if overlap is None else 40 - overlap, 40)
    seen = controls.reruns["real"].sample(Draws(0), slice(0, 500)).flatten(1)
    assert torch.cdist(seen, controls.common.read(range(count)).flatten(1) / 255).min() > 1


def test_controls_with_no_real_images(tmp_path, capsys):
    teacher = ["model.source=custom", "model.factory=tests.test_supplies:teacher"]
    teacher += ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    train(tmp_path, *SMALL, *teacher, "controls=true")
    assert "cannot be scored" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "controls").iterdir()] == ["noise"]


def teacher():
    return reference.trained(fashion.build("teacher").network)


def test_bad_settings(refused, idx_folder):
    refused("needs .*synthesis.data", "synthesis=folder")
    refused("makes no images", "task=invert", "synthesis=folder")
    refused("already includes", "controls=true", "task.control=noise")
    for path in idx_folder.glob("t10k*"):
        shutil.copy(path, path.with_name(path.name.replace("t10k", "train")))
    refused("every image in eval.data", "controls=true", f"eval.data={idx_folder}")
