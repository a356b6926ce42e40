"""``deepinv.quantize``, ``prune`` and ``distill``, beside the command line."""

import copy
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import deepinv
from deepinv.execution.rng import RngKey
from deepinv.models.onnx.runtime import OnnxModule
from tests import faults, tiny
from tests.commands import ROOT, no_exports, summary, train
from tests.ranks import subgroups
from tests.reference import close, trained

FED = {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.4}
ROUNDS = {"steps": 4, "batch_size": 7, "synthesis_steps": 2, "synthesis_batch_size": 5}
TYPED = ["task.steps=4", "task.batch_size=7", "synthesis.steps=2", "synthesis.batch_size=5"]
COMMANDS = {
    "quantize": ["task=quantize", "task.images=7", "task.steps=3"],
    "prune": ["student=pruned", "student.ratio=0.6", "task.images=10", *TYPED],
    "distill": [*faults.STUDENT, *TYPED],
}


def call(name, model, **more):
    more = {"eval_holdout": 0, **more}
    if name == "quantize":
        return deepinv.quantize(model, **{**FED, "images": 7, "steps": 3, **more})
    if name == "prune":
        return deepinv.prune(model, **{**FED, "ratio": 0.6, "images": 10, **ROUNDS, **more})
    RngKey(0).at("weights", "student").seed_torch()  # as the command line starts its student
    return deepinv.distill(model, faults.student(), **{**FED, **ROUNDS, **more})


def check_same_as_command(name, folder):
    train(folder / "command", *COMMANDS[name], *tiny.TEACHER)
    model = tiny.teacher()
    with no_exports():
        result = call(
            name, nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
        )
    if name == "quantize":
        assert result.model.file == (folder / "command" / "model.onnx").read_bytes()
    else:
        close(
            result.model.network.state_dict(), load_file(folder / "command/student.safetensors"), 0
        )
    assert result.summary.keys() == summary(folder / "command").keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_gives_the_model_of_the_command_line(name, ranks, tmp_path):
    check_same_as_command(name, tmp_path / "one")
    ranks.run(check_same_as_command, name, tmp_path / "three")


@pytest.mark.parametrize("name", COMMANDS)
def test_nothing_is_changed_or_written_until_save(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny.teacher().train()
    model[0].requires_grad_(False)
    before = copy.deepcopy(model)
    with torch.no_grad():
        result = call(name, model, controls=True)
    assert not list(tmp_path.iterdir())
    close(model.state_dict(), before.state_dict(), 0)
    for layer, was in zip(model.modules(), before.modules(), strict=True):
        assert (type(layer), layer.training, layer._forward_pre_hooks) == (type(was), True, {})
    for weight, was in zip(model.parameters(), before.parameters(), strict=True):
        assert (weight.requires_grad, weight.grad) == (was.requires_grad, None)
    assert not any(isinstance(one, deepinv.SyncBatchNorm) for one in result.model.modules())

    result.save("out")
    assert json.loads((tmp_path / "out/summary.json").read_text()) == result.summary
    assert "<table" in (tmp_path / "out/report.html").read_text()
    images = torch.rand(5, 1, 28, 28)
    if name == "quantize":
        assert (tmp_path / "out/model.onnx").read_bytes() == result.model.file
    else:
        close(torch.export.load("out/student.pt2").module()(images), result.model(images), 1e-4)
        exported = OnnxModule((tmp_path / "out/student.onnx").read_bytes())
        close(exported(images), result.model(images), 1e-4)
        assert min(result.summary[f"{role}onnx_latency_ms"] for role in ("", "teacher_")) > 0
    assert list((tmp_path / "out/controls/noise").iterdir())
    assert not list(tmp_path.rglob("*.partial*"))


@no_exports()
def test_the_student_and_the_random_state_stay_as_they_were():
    student, model = faults.student(), tiny.teacher()
    before, state = copy.deepcopy(student.state_dict()), torch.get_rng_state()
    result = deepinv.distill(model, student, **FED, **ROUNDS)
    close(student.state_dict(), before, 0)
    close(torch.get_rng_state(), state, 0)
    assert not torch.equal(result.model.network[0].weight, student[0].weight)


def check_unequal_students():
    """The last rank stays out, so a collective over all ranks would hang."""
    if dist.get_rank() == 2:
        return
    keywords = {**FED, **ROUNDS, "precision": "fp64", "eval_holdout": 2, "output": "classification"}
    model = tiny.teacher()
    torch.manual_seed(dist.get_rank())
    student = faults.student()
    with no_exports():
        shared = deepinv.distill(model, student, **keywords, process_group=subgroups[2])
        if dist.get_rank() == 0:
            alone = deepinv.distill(model, student, **keywords, sync=False)
            close(shared.model.state_dict(), alone.model.state_dict(), 1e-6)


def test_a_group_of_ranks_trains_the_student_of_its_first(ranks):
    ranks.run(check_unequal_students)


@no_exports()
def test_given_images_replace_synthesis_and_a_result_can_be_compressed_again():
    images = torch.rand(40, 1, 28, 28)
    with mock.patch.multiple("deepinv.jobs.stages.images", ReplayPool=None, Inversion=None):
        pruned = deepinv.prune(tiny.teacher(), **FED, steps=3, images=images, eval_holdout=0)
        quantized = deepinv.quantize(pruned.model, images=images, eval_holdout=0)
    assert quantized.summary["parameters"] == pruned.summary["parameters"]
    close(quantized.model(images), pruned.model(images), 0.05)


def test_a_notebook_gets_a_bar_and_needs_neither_hydra_nor_wandb(tmp_path):
    code = f"""
import sys, types
sys.modules.update(hydra=None, omegaconf=None, wandb=None, ipykernel=types.ModuleType("ipykernel"))
import deepinv
from tests import tiny
deepinv.prune(tiny.teacher(), **{FED}, **{ROUNDS}, images=5).save({str(tmp_path)!r})
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "100%|" in done.stderr and not done.stdout


def test_a_timm_model_brings_its_metadata():
    timm = pytest.importorskip("timm")
    model = trained(timm.create_model("test_resnet", num_classes=3)).float()
    config = timm.data.resolve_model_data_config(model)
    inputs = {key: config[key] for key in ("input_size", "mean", "std")}
    close(deepinv.invert(model, 2, steps=2), deepinv.invert(model, 2, steps=2, **inputs), 0)


def test_a_hugging_face_model_brings_its_metadata(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    trained(transformers.ResNetForImageClassification(config)).float().save_pretrained(tmp_path)
    steps = {"size": {"shortest_edge": 20}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(steps))
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    given = deepinv.invert(model, 2, steps=2, input_size=(3, 20, 20), mean=0.5, std=0.25)
    close(deepinv.invert(model, 2, steps=2), given, 0)
