"""Inputs on which a job's defaults once gave a wrong result, or lost one, in silence."""

import json
import shutil
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional as F

import deepinv
from deepinv.errors import UserError
from deepinv.evaluation.intervals import Interval
from deepinv.images.idx import read_idx
from deepinv.jobs.trial import Trial
from deepinv.models import fashion
from deepinv.synthesis import pixels, views
from tests import kinds, tiny
from tests.commands import ROOT, no_exports, planned, save, summary, train
from tests.networks import any_size
from tests.reference import trained
from tests.resuming import cut_off, files

FASHION = {"input_size": (1, 28, 28), "mean": 0.286, "std": 0.353, "progress": False}


def block(inputs, outputs, stride):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


def small_classifier():
    layers = *block(1, 16, 2), *block(16, 32, 2), *block(32, 32, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def off_scale(student):
    """Its outputs are huge in evaluation mode, and as usual in train mode."""
    for layer in student:
        if isinstance(layer, nn.Conv2d):
            layer.weight.data *= 30
    return student


def with_spectral_norm(student):
    for layer in student:
        if isinstance(layer, nn.Conv2d):
            nn.utils.spectral_norm(layer)
    return student


@no_exports()
@pytest.mark.parametrize("change", [off_scale, with_spectral_norm])
def test_a_student_whose_outputs_start_huge_does_not_spoil_the_images(change):
    student, settings = change(small_classifier()), {"steps": 60, "eval_holdout": 0}
    result = deepinv.distill(fashion.teacher(), student, **FASHION, **settings, jvp_kind="none")
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    assert (result.model(images / 255).argmax(1) == labels).float().mean() > 0.6


@pytest.mark.parametrize(
    "given", [[], ["synthesis.lr=0.1", "synthesis.window=2.5", "synthesis.zoom=0.3"]]
)
def test_the_saved_plan_holds_what_the_optimiser_uses(given, tmp_path):
    with (
        mock.patch.object(pixels, "adam", side_effect=pixels.adam) as adam,
        mock.patch.object(
            views.RandomDistortion,
            "_moved",
            autospec=True,
            side_effect=views.RandomDistortion._moved,
        ) as view,
    ):
        train(tmp_path, "task=invert", *tiny.TEACHER, "task.images=2", "task.steps=1", *given)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["synthesis"]
    assert (adam.call_args.args[1], view.call_args.args[0].zoom) == (saved["lr"], saved["zoom"])
    if given:
        assert (saved["lr"], saved["window"], saved["zoom"]) == (0.1, 2.5, 0.3)


def test_a_stored_run_keeps_its_effective_values_over_several_starts(tmp_path):
    folder = shutil.copytree(ROOT / "tests/files/runs/0.4/invert_with_a_rate", tmp_path / "run")
    overrides = json.loads((folder / "expected.json").read_text())["overrides"]
    assert "synthesis.lr=0.1" in overrides
    assert not cut_off(folder, overrides, 1)
    train(folder, *overrides)
    saved = yaml.safe_load((folder / "config.yaml").read_text())["synthesis"]
    assert saved["lr"] == pytest.approx(0.1 * (28 / 224) ** 0.5, rel=1e-3)


def large_classifier():
    return any_size()


def test_a_micro_batch_does_not_change_a_quantized_file(tmp_path):
    job = ["task=quantize", "model=custom", f"model.factory={__name__}:large_classifier"]
    job += ["model.input_size=[3,72,72]", "model.mean=[0.5]", "model.std=[0.25]", "task.images=8"]
    job += ["task.steps=2", "task.attempts=[light]"]
    train(tmp_path / "plain", *job)
    assert not cut_off(tmp_path / "changed", [*job, "task.micro_batch=2"], 1)
    train(tmp_path / "changed", *job, "task.micro_batch=3")
    plain, changed = (
        (tmp_path / name / "model.onnx").read_bytes() for name in ("plain", "changed")
    )
    assert plain == changed


def test_any_changed_image_of_the_reference_is_refused(tmp_path, capsys):
    random = np.random.default_rng(0)
    for index in range(48):
        save(
            tmp_path / f"trusted/{index:02d}.png",
            Image.fromarray(random.integers(256, size=(28, 28), dtype=np.uint8)),
        )
    job = ["task=inspect", *tiny.TEACHER, f"task.data={tmp_path}/trusted", "task.window=4"]
    shutil.copytree(tmp_path / "trusted", tmp_path / "reference")
    job.append(f"task.reference={tmp_path}/reference")
    train(tmp_path / "run", *job)
    shutil.copy(tmp_path / "reference/00.png", tmp_path / "reference/01.png")
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", *job)
    assert "task.reference holds has changed" in capsys.readouterr().err


def inversion(count, seed=0):
    return deepinv.run(
        "invert", kinds.build(), **kinds.FED, images=count, steps=1, seed=seed, progress=False
    )


@pytest.mark.parametrize("has_checksums", [True, False])
def test_saving_over_an_earlier_result_leaves_this_one_and_the_users_files(has_checksums, tmp_path):
    folder = tmp_path / "saved"
    inversion(14).save(folder)
    if not has_checksums:  # as the command line and version 0.4 write it
        figures = {key: value for key, value in summary(folder).items() if key != "checksums"}
        (folder / "summary.json").write_text(json.dumps(figures))
    mine = {"notes.txt", "images/best/0000009.png", "images/000/0000099.png"}
    for name in mine:
        save(folder / name, format="PNG")
    later = inversion(4, seed=1)
    later.save(folder)
    later.save(tmp_path / "fresh")
    assert files(folder).keys() == files(tmp_path / "fresh").keys() | mine


def test_saving_keeps_a_file_of_an_earlier_result_that_the_user_has_changed(tmp_path):
    deepinv.calibrate(kinds.build(), 3, **kinds.FED, steps=1, progress=False).save(tmp_path)
    (tmp_path / "calibration.txt").write_text("my own list")
    inversion(1).save(tmp_path)
    assert (tmp_path / "calibration.txt").read_text() == "my own list"
    assert not (tmp_path / "calibration.npy").exists()
    assert len(list(tmp_path.rglob("*.png"))) == 1


@no_exports()
@pytest.mark.parametrize(
    ("error", "recovered"), [((0.22, 0.18, 0.26), True), ((0.3, 0.25, 0.4), False)]
)
def test_a_recovery_is_undone_only_if_it_is_clearly_worse(error, recovered):
    errors = cycle(mock.Mock(error=Interval(*values)) for values in (error, (0.2, 0.16, 0.24)))
    compare = mock.Mock(side_effect=errors, uncertainty=1.0)
    with mock.patch.object(Trial, "comparison", return_value=compare):
        result = deepinv.prune(
            tiny.teacher(), **FASHION, steps=2, images=8, synthesis_steps=1, eval_holdout=0
        )
    assert result.summary["recovered"] == recovered


def digit_reader():
    random, images = np.random.default_rng(0), []
    for index in range(500):
        canvas, font = Image.new("L", (28, 28)), ImageFont.load_default(random.uniform(18, 28))
        ImageDraw.Draw(canvas).text(
            tuple(random.uniform(12, 16, 2)), str(index % 10), 255, font, "mm"
        )
        images.append(np.array(canvas.rotate(random.uniform(-15, 15))))
    images, model = torch.tensor(np.array(images))[:, None] / 255, small_classifier()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for chosen in torch.randint(500, (60, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[chosen]), chosen % 10).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("task", ["invert", "prune", "quantize"])
def test_views_are_mirrored_only_if_the_answers_allow_it(task):
    fed = f"task={task}", "model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"
    assert not planned(*fed, model=digit_reader()).task.flip
    assert planned(f"task={task}").task.flip
    assert not planned(f"task={task}", "task.flip=false").task.flip


def test_with_no_student_the_users_model_is_pruned_and_the_plan_says_so(tmp_path, capsys):
    job = ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES]
    job += ["task.steps=2", "task.images=8", "synthesis.steps=1"]
    assert not cut_off(tmp_path, job, 1)
    train(tmp_path, *job)
    assert "No student is named, so it is cut from the model" in capsys.readouterr().out
    figures = summary(tmp_path)
    assert figures["task"] == "prune" and figures["macs"] <= 0.7 * figures["teacher_macs"]


def test_saving_spares_a_run_folder_and_the_images_that_the_job_read(tmp_path):
    train(tmp_path / "run", "task=invert", *tiny.TEACHER, "task.images=2", "task.steps=1")
    before = files(tmp_path / "run")
    with pytest.raises(UserError, match="run folder of another job"):
        inversion(1).save(tmp_path / "run")
    assert files(tmp_path / "run") == before

    inversion(4).save(folder := tmp_path / "saved")
    with no_exports():
        settings = {"synthesis": "folder", "synthesis_data": folder / "images", "eval_holdout": 0}
        deepinv.distill(
            kinds.build(), kinds.build(width=4), **kinds.FED, steps=1, progress=False, **settings
        ).save(folder)
    assert len(list(folder.glob("images/*/*.png"))) == 4


def test_a_result_without_its_images_is_not_saved(tmp_path):
    result = deepinv.calibrate(kinds.build(), 2, **kinds.FED, steps=1, keep_images=False)
    with pytest.raises(UserError, match="keep_images=False"):
        result.save(tmp_path)


@pytest.mark.parametrize(
    ("task", "given"),
    [
        ("pretrain", {"images": torch.rand(2, 3, 8, 12)}),
        ("invert", {"own_images": torch.rand(2, 3, 8, 12)}),
        ("ntk", {"terms": {"mine": (1.0, lambda batch: batch.logits.sum(1))}}),
    ],
)
def test_an_input_that_the_task_would_ignore_is_refused(task, given):
    with pytest.raises(UserError, match=f"task={task} cannot use .* as {next(iter(given))}"):
        deepinv.run(task, kinds.build(), **kinds.FED, **given)


@no_exports()
@pytest.mark.parametrize("form", ["pixels", "boxes"])
def test_a_student_of_maps_disagrees_at_the_coarse_size_too(form):
    fed = kinds.FED | {"input_size": (3, 32, 32), "progress": False, "eval_holdout": 0}
    stages = {"synthesis_stages": [[0.5, 0.5], [1.0, 0.5]], "synthesis_min_size": 8}
    small = {"synthesis_steps": 2, "synthesis_batch_size": 2, "synthesis_warmup_rounds": 0}
    result = deepinv.distill(
        kinds.build(form), kinds.build(form, width=4), steps=1, **fed, **stages, **small
    )
    assert result.report.rows[-1]["loss/disagreement"] < 0


def test_controls_follow_a_search_that_found_no_cut(class_folders, tmp_path):
    job = ["task=quantize", "task.ratio=auto", "controls=true", f"eval.data={class_folders}"]
    job += ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES]
    with mock.patch.object(Trial, "is_enough", return_value=False):
        train(tmp_path, *job, "task.images=4", "task.steps=1", "task.recovery.steps=1")
    assert summary(tmp_path)["ratio"] == 0
    assert summary(tmp_path)["controls"].keys() == {"synthetic", "noise", "pink", "real"}


def test_a_control_with_steps_and_images_that_it_does_not_need(tmp_path, capsys):
    words = ["task.control=noise", "task.steps=10", "task.images=32", "dry_run=true"]
    train(tmp_path, "task=quantize", *tiny.TEACHER, *words)
    assert "not used with task.control=noise" in capsys.readouterr().err


class HeadInFloat(nn.Sequential):
    """It leaves autocast, and forgets to convert what comes in."""

    def forward(self, x):
        x = self[1](self[0](x))
        with torch.autocast(x.device.type, enabled=False):
            return self[2](x).mean((2, 3))


def test_a_model_that_fails_under_autocast_runs_in_fp32(capsys):
    model = trained(HeadInFloat(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))).float()
    with mock.patch("deepinv.jobs.plan.fastest_format", return_value="bf16"):
        result = deepinv.run("invert", model, **kinds.FED, images=2, steps=2)
    assert result.plan["precision"] == result.summary["precision"] == "fp32"
    assert "because the model fails under autocast" in capsys.readouterr().err


@no_exports()
def test_a_student_is_not_scored_on_the_images_that_it_learned_from(idx_folder):
    learned = read_idx(idx_folder, "t10k").images[:15] / 255
    scored = {"eval_data": idx_folder, "eval_holdout": 0}
    result = deepinv.prune(fashion.teacher(), **FASHION, steps=1, images=learned, **scored)
    assert result.summary["eval_images"] == 40 - 15
