"""What one plan and one pipeline give every task: dry runs, Python calls and additions."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import deepinv
from deepinv.jobs.settings import task_names
from deepinv.jobs.stage import Stage
from deepinv.models import fashion
from deepinv.models.onnx.export import OnnxModule
from deepinv.options import recipes
from deepinv.trees import leaves, merged
from tests import tiny
from tests.commands import INVERT, SMALL, metrics, summary, train
from tests.faults import STUDENT
from tests.reference import close
from tests.resuming import cut_off, files, results

FED = {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.4, "progress": False}
QUANTIZE = ["task=quantize", *tiny.TEACHER, "task.images=4", "task.steps=2"]
PRUNE = [*SMALL[:2], *SMALL[3:5], "task.images=5"]
STAGE = """
from deepinv.jobs.stage import Stage as Base
from deepinv.modules.copies import faithful_copy

class Stage(Base):
    def run(self, job):
        self.state.models["module"] = model = faithful_copy(self.state.models["module"])
        model.network[-1].bias.data[3] = 100
        self.state.summary["favourite"] = 3
"""


@pytest.mark.parametrize("task", task_names())
def test_a_dry_run_prints_the_plan_and_writes_nothing(task, idx_folder, tmp_path, capsys):
    words = [f"task={task}", *tiny.TEACHER, "dry_run=true", "wandb.mode=offline"]
    words += [f"task.data={idx_folder}"] * (is_fed := task in ("inspect", "ntk", "pretrain"))
    if task == "compare":
        words.append("task.candidate=tests.candidates:tiny_teacher")
    before = set(tmp_path.rglob("*"))
    with mock.patch("wandb.init") as init, pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        train(tmp_path / "run", *words)
    assert set(tmp_path.rglob("*")) == before and not init.called
    output, errors = capsys.readouterr()
    assert re.match(rf"plan:\n  task +name={task} stages=", output) and "auto " not in output
    source = re.escape(str(idx_folder)) if is_fed else "the model's statistics"
    assert re.search(f"output read as classification; images from {source}\n", output)
    assert re.search(r"\nEstimated time: .*(second|minute|hour)s\n$", output) and not errors


def test_a_dry_run_checks_the_model(refused):
    refused("model cannot take images of size", "dry_run=true", "model.input_size=[1,9,9]")


def test_the_folder_the_report_and_wandb_hold_the_values_that_ran(tmp_path, capsys):
    with mock.patch("wandb.init", side_effect=RuntimeError) as init:
        train(tmp_path, *SMALL, "wandb.mode=offline", "eval.holdout=4", report=True, export=True)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    for settings in (saved, init.call_args.kwargs["config"]):
        assert settings["synthesis"]["recipe"] == "generator"
        assert not [key for key, value in leaves(settings) if value in ("auto", None)]
        assert not {"verifier", "prior"} & settings.keys() and "zoom" not in settings["synthesis"]
    page = (tmp_path / "report.html").read_text()
    assert "recipe: generator" in page and not re.search(r"\w: (auto|null)\n", page)
    assert "held-out" in capsys.readouterr().out
    assert (tmp_path / "student.onnx").stat().st_size > 0


def test_a_model_file_of_ones_own_needs_only_the_keys_that_differ(tmp_path):
    own = {"factory": "tests.tiny:teacher", "input_size": [1, 28, 28], "mean": [0.3], "std": [0.4]}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text(yaml.safe_dump(own), "utf-8-sig")
    train(tmp_path / "file", *INVERT, "model=mine", f"--config-dir={tmp_path}")
    train(tmp_path / "typed", *INVERT, *tiny.TEACHER)
    assert results(tmp_path / "file") == results(tmp_path / "typed")


def test_task_prune_is_student_pruned(tmp_path):
    words = [*PRUNE, *tiny.TEACHER, "eval.holdout=4"]
    train(new := tmp_path / "new", "task=prune", "task.ratio=0.4", *words)
    train(old := tmp_path / "old", "student=pruned", "student.ratio=0.4", *words)
    close(*(load_file(run / "student.safetensors") for run in (new, old)), 0)
    assert summary(new)["task"] == summary(old)["task"] == "prune"
    assert summary(new)["fidelity"] == summary(old)["fidelity"]


def test_a_pruning_leaves_excluded_layers_whole(tmp_path):
    widths = []
    for name in ("[]", "[stage2]"):
        train(tmp_path / name, "task=prune", *PRUNE, f"task.exclude={name}")
        widths.append(len(load_file(tmp_path / name / "student.safetensors")["stage2.conv.weight"]))
    assert widths[0] < widths[1] == len(fashion.build("teacher").network.stage2.conv.weight)


def test_a_quantization_leaves_excluded_layers_in_float(tmp_path, refused):
    refused("task.exclude.*nothing", *QUANTIZE, "task.exclude=[nothing]")
    train(tmp_path, *QUANTIZE, "task.exclude=[3]")
    figures = summary(tmp_path)
    assert (figures["quantized_convolutions"], figures["convolutions"]) == (1, 2)


def test_calibrate_gives_the_files_of_the_command_line(tmp_path):
    train(tmp_path / "command", "task=calibrate", *QUANTIZE[1:])
    result = deepinv.calibrate(tiny.teacher(), 4, steps=2, **FED)
    result.save(tmp_path / "function")
    saved, expected = files(tmp_path / "function"), files(tmp_path / "command")
    for name in saved.keys() - {"summary.json", "report.html"}:
        assert saved[name] == expected[name]
    assert len(saved) == 4 + 4
    array = torch.tensor(np.load(tmp_path / "function/calibration.npy"))
    assert (array * 0.4 + 0.3 - result.images).abs().max() < 1 / 255


@pytest.mark.parametrize(
    ("task", "own", "file"),
    [
        ("inspect", {}, "moments"),
        ("ntk", {"images": 4, "classes": [0, 1]}, "ntk"),
        ("pretrain", {"steps": 2, "batch_size": 9}, "model"),
    ],
)
def test_run_gives_the_file_of_the_command_line(task, own, file, idx_folder, tmp_path):
    own, model = own | {"data": str(idx_folder)}, tiny.teacher()
    words = [f"task.{key}={json.dumps(value)}" for key, value in own.items()]
    train(tmp_path / "command", f"task={task}", *tiny.TEACHER, *words)
    deepinv.run(task, model, **FED, **own).save(tmp_path / "function")
    close(
        *(load_file(tmp_path / one / f"{file}.safetensors") for one in ("function", "command")), 0
    )
    close(model.state_dict(), tiny.teacher().state_dict(), 0)


def test_a_new_stage_takes_one_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "my.py").write_text(STAGE)
    words = [*QUANTIZE, "task.stages=[images,my.py:Stage,quantize,judge,export]"]
    train("run", *words)
    file = OnnxModule((tmp_path / "run/model.onnx").read_bytes())
    assert file(torch.rand(5, 1, 28, 28)).argmax(1).tolist() == [3] * 5
    assert summary(tmp_path / "run")["favourite"] == 3
    (tmp_path / "my.py").write_text(STAGE.replace("100", "200"))
    with pytest.raises(SystemExit, match="2"):
        train("run", *words)
    assert "my.py:Stage holds has changed" in capsys.readouterr().err


def test_a_new_loss_term_takes_one_file_and_a_recipe(tmp_path, monkeypatch):
    (tmp_path / "dark.py").write_text("def term(batch):\n    return batch.images.mean((1, 2, 3))")
    entry = {"terms": {"dark": {"_target_": f"{tmp_path}/dark.py:term", "weight": 5.0}}}
    monkeypatch.setitem(recipes(), "dark", merged(recipes()["pixels"], entry))
    first = {}
    for name, words in {"usual": [], "typed": ["synthesis.terms.dark.weight=10"]}.items():
        train(tmp_path / name, *INVERT, *tiny.TEACHER, "synthesis=dark", *words)
        first[name] = metrics(tmp_path / name)[0]["loss/dark"]
    assert first["typed"] == pytest.approx(2 * first["usual"]) and first["usual"] > 0
    train(tmp_path / "other", *INVERT, *tiny.TEACHER)
    assert "loss/dark" not in metrics(tmp_path / "other")[0]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    assert not cut_off(folder, [*SMALL, *tiny.TEACHER, *STUDENT], 6)
    return files(folder)


@pytest.mark.parametrize("version", [deepinv.__version__, "0.1.0"])
@pytest.mark.parametrize(
    "edit",
    [
        "task: {stages: [images, CODE, distill, judge, export]}",
        "task: {stages: [{_target_: CODE}]}",
        "synthesis: {terms: {own: {_target_: CODE, weight: 1}}}",
        "synthesis: {recipe: pixels, terms: {class_: {_target_: CODE, weight: 1}}}",
        "model: {factory: CODE}",
        "student: {factory: CODE}",
        "student: {weights: PICKLE, trust_pickle: true}",
        "prior: {source: custom, factory: CODE}",
        "eval: {metric: CODE, data: FOLDER}",
    ],
)
def test_an_edited_folder_runs_no_code(edit, version, stopped, tmp_path):
    run, mark = tmp_path / "run", tmp_path / "mark"
    for name, content in stopped.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(content)
    (run / "code.py").write_text(f"open({str(mark)!r}, 'w').close()\nf = print")
    (run / "code.pt").write_bytes(f"cos\nmkdir\n(V{mark}\ntR.".encode())
    for name, path in {"CODE": "code.py:f", "PICKLE": "code.pt", "FOLDER": ""}.items():
        edit = edit.replace(name, f"'{run / path}'")
    settings = merged(yaml.safe_load(stopped["config.yaml"]), yaml.safe_load(edit))
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    (run / "checkpoint/run.json").write_text(json.dumps({"wandb_id": "a", "version": version}))
    try:
        train(run, *SMALL, *tiny.TEACHER, *STUDENT, "synthesis=generator")
    except SystemExit as exit:
        assert exit.code == 2
    else:
        assert "code.p" not in (run / "config.yaml").read_text()
    assert not mark.exists()


def test_a_verdict_is_printed_without_the_export_stage(tmp_path, capsys):
    train(tmp_path, *SMALL, *tiny.TEACHER, "task.stages=[images,distill,judge]", "eval.holdout=4")
    assert f"{summary(tmp_path)['verdict_reason']}." in capsys.readouterr().out


@pytest.mark.parametrize(
    "stages", ["images,export,quantize,judge", "images,quantize,prune,distill,judge,export"]
)
def test_stages_in_an_order_that_would_lose_a_result_are_refused(stages, refused):
    refused("and must have it after", *QUANTIZE, "task.ratio=0.3", f"task.stages=[{stages}]")


class Zeroing(Stage):
    @torch.no_grad()
    def run(self, job):
        self.state.models["module"].network[-1].weight.zero_()


def test_a_stage_of_ones_own_changes_the_quantized_file_and_not_the_original():
    stages = ["images", f"{__name__}:Zeroing", "quantize"]
    result = deepinv.quantize(tiny.teacher(), images=4, steps=1, stages=stages, **FED)
    logits = result.model(torch.rand(2, 1, 28, 28))
    close(logits[0], logits[1], 1e-6)
