"""The verdict of a whole job, with and without real images."""

import re
from types import SimpleNamespace

import pytest
import torch

import deepinv
from deepinv.compression import holdout
from deepinv.models import fashion
from tests import tiny
from tests.commands import no_exports, summary, train
from tests.networks import teacher
from tests.resuming import cut_off

TINY = ["task=quantize", *tiny.TEACHER, "task.images=4", "task.steps=3", "eval.holdout=4"]


@no_exports()
def test_a_good_model_passes_and_a_ruined_one_fails_with_no_real_image():
    short = {"images": 32, "steps": 100}
    good = deepinv.quantize(teacher(), **short).summary
    assert (good["verdict"], good["real_fidelity"]) == ("pass", None)
    ruined = deepinv.prune(teacher(), ratio=0.9, images=64, steps=5, synthesis_steps=20)
    assert ruined.summary["fidelity"] < 80 < good["fidelity"]
    assert repr(ruined).startswith("Verdict: FAIL: fidelity is")
    assert "a lower ratio" in repr(ruined)


def test_images_that_missed_the_statistics_vouch_for_nothing_and_real_ones_overrule(
    tmp_path, capsys
):
    model = [
        "model.source=custom",
        "model.factory=tests.networks:teacher",
        "model.input_size=[1,28,28]",
        "model.mean=[0]",
        "model.std=[1]",
    ]
    rough = ["task=quantize", "task.steps=3", "task.images=8", "eval.holdout=8", *model]
    train(tmp_path / "alone", *rough)
    assert "did not reach the statistics" in summary(tmp_path / "alone")["verdict_reason"]
    assert (
        capsys.readouterr().out.partition("Finished")[2].splitlines()[1].startswith("Verdict: FAIL")
    )
    train(tmp_path / "scored", *rough, f"eval.data={fashion.TEST_IMAGES}")
    figures = summary(tmp_path / "scored")
    lost = figures["float_accuracy"] - figures["accuracy"]
    assert figures["verdict"] == ("pass" if lost <= 3 else "fail")
    assert "accuracy on real images" in figures["verdict_reason"]


def test_the_held_back_images_are_new_and_change_nothing(monkeypatch):
    made, run_aside, fed = (
        [],
        holdout.Inversion.run_aside,
        {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.4},
    )
    monkeypatch.setattr(
        holdout.Inversion, "run_aside", lambda *args: made.append(run_aside(*args)) or made[0]
    )
    files = [
        deepinv.quantize(tiny.teacher(), **fed, images=4, steps=3, eval_holdout=count).model.file
        for count in (4, 0)
    ]
    assert files[0] == files[1]
    used = deepinv.invert(tiny.teacher(), 4, **fed, steps=3, synthesis="calibration")[0]
    assert torch.cdist(made[0].flatten(1) / 255, used.flatten(1)).min() > 0.2


@no_exports()
@pytest.mark.parametrize(("doubt", "expected"), [(None, ["32"]), ("too rough", ["32", "34"])])
def test_held_back_images_take_more_steps_only_if_they_must(
    tmp_path, capsys, monkeypatch, doubt, expected
):
    monkeypatch.setattr(holdout, "doubt_of", lambda *_: doubt)
    train(tmp_path, *TINY, "task.steps=34")
    assert re.findall(r"held-back images in (\d+) steps", capsys.readouterr().out) == expected


def test_a_job_resumes_among_its_held_back_images(tmp_path):
    train(tmp_path / "whole", *TINY)
    assert not cut_off(tmp_path / "pieces", TINY, 4)
    train(tmp_path / "pieces", *TINY)
    for key in ("fidelity", "verdict_reason"):
        assert summary(tmp_path / "pieces")[key] == summary(tmp_path / "whole")[key]


def test_a_result_below_the_least_fidelity_is_saved_and_exits_with_3(tmp_path):
    ruined = [
        "student=pruned",
        "student.ratio=0.9",
        "task.images=4",
        "task.steps=1",
        "synthesis.steps=1",
        "synthesis.batch_size=4",
    ]
    for _ in range(2):  # the second finds it finished
        with pytest.raises(SystemExit, match=r"^3$"):
            train(tmp_path / "strict", *ruined, "task.min_fidelity=99")
    assert (tmp_path / "strict/student.safetensors").exists()
    train(tmp_path / "lax", *ruined, "task.min_fidelity=1")
    assert summary(tmp_path / "lax")["verdict"] == "fail"


def test_a_file_that_is_slower_than_float_leads_the_summary(monkeypatch):
    monkeypatch.setattr("deepinv.compression.post_training.latencies", lambda *_: [2.0, 1.0])
    result = deepinv.quantize(
        teacher(), images=torch.rand(8, 1, 28, 28), eval_holdout=0, eval_data=fashion.TEST_IMAGES
    )
    assert "slower than float" in "".join(repr(result).splitlines()[:3])
    assert "slower than float" in result.summary["warnings"][0]


def test_more_images_than_memory_are_refused(refused):
    large = [
        "model=custom",
        "model.factory=tests.kinds:build",
        "model.input_size=[3,224,224]",
        "model.mean=[0]",
        "model.std=[1]",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=23e9))
        refused("task.images=1000000 needs 301 GB", "task=quantize", "task.images=1000000", *large)
        pool = ["student=pruned", "task.steps=1000000", *large]
        refused("task.images=50000 needs 30 GB", "task.images=50000", *pool)
        refused(
            "task.pool_size=50000 needs 30 GB", "task.images=null", "task.pool_size=50000", *pool
        )
