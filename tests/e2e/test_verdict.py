"""The verdict of a whole job, with and without real images."""

from types import SimpleNamespace

import pytest
import torch

import deepinv
from deepinv.images.folders import to_picture
from deepinv.images.idx import read_idx
from deepinv.jobs import trial
from deepinv.models import fashion
from tests import tiny
from tests.commands import no_exports, save, summary, train
from tests.networks import teacher

TRAINED = ["model=custom", "model.factory=tests.networks:teacher", "model.input_size=[1,28,28]"]
TRAINED += ["model.mean=[0]", "model.std=[1]"]
ROUGH = ["task=quantize", "task.steps=3", "task.images=8"]
FED = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD, "progress": False}
QUICK = FED | {"images": 8, "steps": 2, "eval_holdout": 0}


@no_exports()
def test_a_good_model_passes_and_a_ruined_one_fails_with_no_real_image():
    good = deepinv.quantize(teacher(), images=16, steps=20)
    low, high = good.summary["fidelity_interval"]
    assert (good.summary["verdict"], good.summary["real_fidelity"]) == ("pass", None)
    ruined = deepinv.prune(teacher(), ratio=0.9, images=64, steps=5, synthesis_steps=5)
    assert ruined.summary["fidelity"] < 92 < low < good.summary["fidelity"] < high
    assert repr(ruined).startswith("Verdict: FAIL: fidelity is")
    assert "a lower ratio" in repr(ruined)
    table = ruined.report.html().partition('id="changes"')[2].partition("</table>")[0]
    assert (table.count("<img"), table.count("% sure")) == (4, 8)


def test_a_folded_classifier_is_judged_on_its_merits(tmp_path):
    torch.onnx.export(teacher(), (torch.rand(1, 1, 28, 28),), tmp_path / "a.onnx", dynamo=False)
    fed = [f"model.weights={tmp_path / 'a.onnx'}", "model.mean=[0]", "model.std=[1]"]
    train(tmp_path / "run", *ROUGH, "model=onnx", *fed, "eval.holdout=16", "task.min_fidelity=95")
    assert summary(tmp_path / "run")["verdict"] == "pass"


def test_a_new_student_gets_no_estimate_and_says_so_at_the_start(tmp_path, capsys):
    short = ["task.steps=1", "synthesis.steps=1", "synthesis.batch_size=4", "task.min_fidelity=0"]
    with pytest.raises(SystemExit, match=r"^3$"):
        train(tmp_path, *TRAINED, *short, "eval.holdout=4")
    before, _, after = capsys.readouterr().out.partition("Finished")
    assert "cannot pass" in before and "30 or more real images" in before
    assert "Verdict: UNVERIFIED" in after and summary(tmp_path)["fidelity"] is None


def clothes(folder, name):
    data = read_idx(fashion.TEST_IMAGES, "t10k")
    for index, label in enumerate(data.labels[:100].tolist()):
        save(folder / name(label) / f"{index}.png", to_picture(data.images[index]))
    return folder


def test_labels_on_which_the_original_is_at_chance_are_refused(tmp_path):
    shifted = clothes(tmp_path, lambda label: str((label + 1) % 10))
    with pytest.raises(ValueError, match=r"guessing gets 10%. Check the labels.*preprocessing"):
        deepinv.quantize(fashion.teacher(), **QUICK, eval_data=shifted)


def test_class_folders_in_an_assumed_order_leave_it_to_fidelity(tmp_path):
    unnamed = clothes(tmp_path, lambda label: "kind " + "jihgfedcba"[label])
    figures = deepinv.quantize(fashion.teacher(), **QUICK, eval_data=unnamed).summary
    assert figures["verdict_reason"].startswith("fidelity is") and figures["accuracy"] < 20


def test_synthetic_images_are_not_called_real_and_do_not_decide(tmp_path, capsys):
    train(tmp_path / "made", *TRAINED, "task=invert", "task.images=40", "task.steps=1")
    train(tmp_path / "run", *TRAINED, *ROUGH, f"eval.data={tmp_path / 'made'}")
    figures = summary(tmp_path / "run")
    assert (figures["verdict"], figures["real_fidelity"]) == ("unverified", None)
    assert "fidelity on 40 synthetic images" in capsys.readouterr().out


def test_the_held_out_images_are_new_and_change_nothing(monkeypatch):
    made, drawn_set, fed = [], trial.synthesise, FED | {"steps": 3}
    monkeypatch.setattr(
        trial, "synthesise", lambda *args, **more: made.append(drawn_set(*args, **more)) or made[0]
    )
    files = [
        deepinv.quantize(tiny.teacher(), **fed, images=4, eval_holdout=count).model.file
        for count in (4, 0)
    ]
    assert files[0] == files[1]
    used = deepinv.invert(tiny.teacher(), 4, **fed, synthesis="calibration")[0]
    assert torch.cdist(made[0].flatten(1) / 255, used.flatten(1)).min() > 0.2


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
    with pytest.raises(SystemExit, match=r"^3$"):  # its fidelity would do, but its accuracy fails
        train(tmp_path / "lax", *ruined, "task.min_fidelity=1")
    assert summary(tmp_path / "lax")["verdict"] == "fail"


def test_a_file_that_is_slower_than_float_leads_the_summary(monkeypatch):
    monkeypatch.setattr(
        "deepinv.compression.post_training.file_latencies", lambda *_, **__: [2.0, 1.0]
    )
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
        refused("task.images=200000 needs 30 GB", "task.images=200000", *pool)
        refused(
            "task.pool_size=200000 needs 30 GB", "task.images=null", "task.pool_size=200000", *pool
        )
