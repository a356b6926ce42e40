"""``task=quantize student=pruned``, and ``deepinv.quantize(ratio=)``."""

import math
from unittest import mock

import onnx
import pytest
import torch
from safetensors.torch import load_file

import deepinv
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.synthesis.pixels import PyramidSource
from tests import tiny
from tests.commands import metrics, planned, shared_figures, summary, train
from tests.reference import close, relative_error

BOTH = ["task=quantize", "student=pruned", "student.ratio=0.3", *tiny.TEACHER, "precision=fp64"]
BOTH += ["task.images=12", "task.batch_size=7", "task.steps=2", "log_every=1"]
BOTH += ["task.recovery.steps=3", "task.recovery.batch_size=5"]
KEYWORDS = {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.4, "precision": "fp64"}
KEYWORDS |= {"ratio": 0.3, "recovery": {"steps": 3, "batch_size": 5}, "eval_holdout": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    with mock.patch.object(
        PyramidSource, "start", autospec=True, side_effect=PyramidSource.start
    ) as batches:
        train(folder, *BOTH, report=True)
    return folder, [index for call in batches.call_args_list for index in call.args[2].spans[0]]


def kernels_of(file):
    stored = onnx.load_from_string(file).graph.initializer
    return sorted(tuple(one.dims) for one in stored if len(one.dims) == 4 and one.dims[-1] > 1)


def outputs(folder):
    images = torch.rand(16, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    return images, OnnxModule((folder / "model.onnx").read_bytes())(images)


def test_one_synthesis_serves_both_and_the_steps_count_on(run):
    folder, made = run
    assert made == list(range(12))
    rows = metrics(folder)
    assert [row["step"] for row in rows] == list(range(1, summary(folder)["steps"] + 1))
    assert [row["step"] for row in rows if "loss/distillation" in row] == [5, 6, 7]


def test_the_file_is_the_pruned_model_in_integers(run):
    folder, figures = run[0], summary(run[0])
    assert 0.5 < figures["macs"] / figures["float_macs"] <= 0.7
    pruned = deepinv.load_pruned(tiny.teacher(), folder / "student.safetensors").float().eval()
    assert sum(weight.numel() for weight in pruned.parameters()) == figures["parameters"]
    assert kernels_of((folder / "model.onnx").read_bytes()) == sorted(
        tuple(pruned[i].weight.shape) for i in (0, 3)
    )
    images, found = outputs(folder)
    assert relative_error(found, pruned((images - 0.3) / 0.4)) < 0.1


def test_the_function_gives_the_file_of_the_command_line(run):
    result = deepinv.quantize(tiny.teacher(), images=12, batch_size=7, steps=2, **KEYWORDS)
    assert result.model.file == (run[0] / "model.onnx").read_bytes()


def test_three_ranks_give_the_result_of_one(run, ranks, tmp_path):
    ranks.run(train, tmp_path, *BOTH)
    close(shared_figures(tmp_path)[:-1], shared_figures(run[0])[:-1], 1e-6)
    close(*(load_file(one / "student.safetensors") for one in (tmp_path, run[0])), 1e-5)
    assert relative_error(outputs(tmp_path)[1], outputs(run[0])[1]) < 0.02


def test_given_images_serve_both_and_each_control_is_pruned_on_its_own(tmp_path):
    images = torch.rand(12, 1, 28, 28)
    with mock.patch.object(PyramidSource, "start", side_effect=AssertionError):
        result = deepinv.quantize(tiny.teacher(), images=images, controls=True, **KEYWORDS)
    figures = result.summary
    assert (figures["steps"], figures["image_source"]) == (4, "tensor")
    assert figures["macs"] <= 0.7 * figures["float_macs"]
    result.save(tmp_path)
    files = {path.read_bytes() for path in tmp_path.rglob("model.onnx")}
    assert len(files) == 3
    for file in files:
        assert sum(math.prod(one) for one in kernels_of(file)) < 6 * 16 + 8 * 6 * 9


def test_the_recipe_is_that_of_pruning_unless_one_is_chosen():
    def recipe(command):
        return planned(*command.split()).synthesis.recipe

    assert recipe("task=quantize student=pruned") == recipe("student=pruned")
    assert recipe("task=quantize student=pruned synthesis=calibration") == recipe("task=quantize")
    assert recipe("task=invert student=pruned") == recipe("task=invert")


def test_a_ratio_out_of_reach_is_refused_before_synthesis(refused):
    refused("student.ratio=0.99: at most", *BOTH, "student.ratio=0.99")
