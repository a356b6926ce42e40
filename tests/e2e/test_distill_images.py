"""Distillation from a folder, by the papers' recipes, and with controls."""

import shutil

import pytest
from safetensors.torch import load_file

from deepinv.models import fashion
from tests import reference
from tests.commands import (
    INVERT,
    SMALL,
    metrics,
    shared_figures,
    summary,
    train,
)
from tests.faults import STUDENT
from tests.reference import close
from tests.tiny import TEACHER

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


def test_a_folder_passes_on_that_real_images_steered_it(tmp_path, idx_folder, capsys):
    train(tmp_path / "seen", "task=inspect", f"task.data={idx_folder}")
    train(tmp_path / "runs/steered", *INVERT, f"statistics.targets={tmp_path}/seen")
    train(tmp_path / "runs/free", *INVERT)
    shutil.rmtree(tmp_path / "seen")
    (tmp_path / "link").symlink_to(next((tmp_path / "runs/steered/images").iterdir()))
    folders = {
        "runs/free": "running",
        **dict.fromkeys(["runs/steered", "link", "runs"], "measured"),
    }
    for index, (folder, targets) in enumerate(folders.items()):
        capsys.readouterr()
        images = ["synthesis=folder", f"synthesis.data={tmp_path / folder}"]
        train(tmp_path / str(index), "task.steps=1", *images, f"eval.data={idx_folder}")
        assert summary(tmp_path / str(index))["targets"] == targets
        assert ("not data-free" in capsys.readouterr().out) == (targets == "measured")


@pytest.mark.parametrize("name", ["fast_dfkd", "adaptive_deepinversion"])
def test_the_papers_recipes_on_any_world_size(ranks, tmp_path, name):
    overrides = [f"experiment={name}", *SMALL, *TEACHER, *STUDENT, "precision=fp64"]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides)
    close(shared_figures(tmp_path / "three"), shared_figures(tmp_path / "one"), 1e-7)


def test_controls_repeat_the_job_and_leave_it_as_it_was(ranks, tmp_path, idx_folder):
    common = [*SMALL, *TEACHER, *STUDENT, "precision=fp64", f"eval.data={idx_folder}"]
    ranks.run(train, tmp_path / "all", *common, "controls=true")
    singles = {"synthetic": [], "noise": ["task.control=noise"], "pink": ["task.control=pink"]}
    singles["real"] = ["task.control=real", f"task.data={idx_folder}"]
    for name, overrides in singles.items():
        train(tmp_path / name, *common, *overrides)
        saved = tmp_path / "all" / ("" if name == "synthetic" else f"controls/{name}")
        close(*(load_file(run / "student.safetensors") for run in (saved, tmp_path / name)), 1e-6)
        expected = {"accuracy": summary(tmp_path / name)["accuracy"], "eval_images": 40}
        assert summary(tmp_path / "all")["controls"][name].items() >= expected.items()
    assert len(metrics(tmp_path / "all")) == 4


def test_controls_with_no_real_images(tmp_path, capsys):
    teacher = ["model.source=custom", f"model.factory={__name__}:teacher"]
    teacher += ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    train(tmp_path, *SMALL, *teacher, "controls=true")
    assert "cannot be scored" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "controls").iterdir()} == {"noise", "pink"}


def teacher():
    return reference.trained(fashion.build("teacher").network)


def test_bad_settings(refused, idx_folder):
    refused("needs .*synthesis.data", "synthesis=folder")
    refused("makes no images", "task=invert", "synthesis=folder")
    refused("already includes", "controls=true", "task.control=noise")
    for path in idx_folder.glob("t10k*"):
        shutil.copy(path, path.with_name(path.name.replace("t10k", "train")))
    refused("every image in eval.data", "controls=true", f"eval.data={idx_folder}")
