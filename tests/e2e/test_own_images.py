"""``task.own_images``: used in every stage, and never scored."""

import shutil

import pytest
import torch

import deepinv
from deepinv.compression.image_providers import TrainingImages
from deepinv.errors import UserError
from deepinv.jobs.stages import distill, prune, quantize
from tests import kinds
from tests.commands import no_exports, summary, train

FED = {"input_size": (3, 8, 12), "mean": 0.5, "std": 0.25, "eval_holdout": 0, "progress": False}
MODEL = ["model=custom", "model.factory=tests.kinds:build", "model.input_size=[3,8,12]"]
JOB = [
    *MODEL,
    "model.mean=[0.5]",
    "model.std=[0.25]",
    "task=prune",
    "task.steps=2",
    "task.images=8",
]


def test_every_stage_gets_them_beside_synthetic_ones(monkeypatch):
    own, shares, sample = torch.full((8, 3, 8, 12), 0.2), {}, TrainingImages.sample

    def watched(self, rng, shard):
        images = sample(self, rng, shard)
        is_own = (images - 0.2).abs().amax((1, 2, 3)) < 1e-6
        shares.setdefault(stage[0], []).extend(is_own.tolist())
        return images

    def noting(kind):
        run = kind.run
        monkeypatch.setattr(kind, "run", lambda *both: (stage.insert(0, kind), run(*both))[1])

    stage, stages = [], (prune.Prune, distill.Distill, quantize.Quantize)
    for kind in stages:
        noting(kind)
    monkeypatch.setattr(TrainingImages, "sample", watched)
    short = {"images": 8, "steps": 2, "recovery": {"steps": 4}}
    result = deepinv.quantize(kinds.build(), ratio=0.2, own_images=own, **short, **FED)
    assert all(0.1 < torch.tensor(shares[kind]).float().mean() < 0.4 for kind in stages)
    assert result.summary["own_images"] == 8
    assert result.summary["image_source"].endswith("and 8 of your own")


def test_they_are_not_scored_and_may_not_change_before_a_resume(tmp_path, class_folders, capsys):
    own = tmp_path / "own"
    shutil.copytree(class_folders / "0", own)
    words = [*JOB, f"task.own_images={own}", f"eval.data={class_folders}"]
    train(tmp_path / "run", *words)
    assert (summary(tmp_path / "run")["own_images"], summary(tmp_path / "run")["eval_images"]) == (
        2,
        5,
    )
    shutil.copy(class_folders / "1/1.png", own / "0.png")
    with pytest.raises(SystemExit):
        train(tmp_path / "run", *words)
    assert "own_images holds has changed" in capsys.readouterr().err


def test_what_cannot_be_meant_is_refused(class_folders):
    for message, settings in {
        "must not be scored": {"own_images": class_folders, "eval_data": class_folders},
        "own_images has shape": {"own_images": torch.rand(2, 3, 8, 8)},
        "uses no other images": {"own_images": class_folders, "control": "noise"},
    }.items():
        with pytest.raises(UserError, match=message), no_exports():
            deepinv.prune(kinds.build(), **settings, **FED)
