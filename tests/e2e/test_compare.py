"""``task=compare`` and ``deepinv.compare``, on the bundled trained model."""

import json
import shutil
from unittest import mock

import onnx
import pytest
import torch
import torch.distributed as dist
from onnx import numpy_helper

import deepinv
from deepinv.errors import UserError
from deepinv.models import fashion
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.outputs.evidence import Finding
from tests import tiny
from tests.candidates import FASHION, exported, fashion_images, quantized
from tests.commands import no_exports, summary, train

FEW = {"eval_holdout": 8, **FASHION}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "float.onnx"
    return exported(fashion.teacher(), fashion_images(), path)


def convolutions(model):
    return [node for node in model.graph.node if node.op_type == "Conv"]


def with_weights_changed(source, path, changes):
    """``changes`` has a function for each pair of a convolution's number and its input's."""
    model = onnx.load(source)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for (layer, place), change in changes.items():
        tensor = weights[convolutions(model)[layer].input[place]]
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, path)
    return path


def test_another_tools_good_file_passes(original, tmp_path):
    path = quantized(original, tmp_path / "int8.onnx", fashion_images())
    result = deepinv.compare(original, path, **FASHION)
    assert result.summary["verdict"] == "pass"
    sizes = result.summary["float_bytes"], result.summary["bytes"]
    assert sizes == (original.stat().st_size, path.stat().st_size)
    assert "latency in ONNX Runtime" in str(result) and "n/a" not in str(result)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_the_layer_that_spoils_a_file_is_named(form, original, tmp_path):
    spoilt = with_weights_changed(original, tmp_path / "a.onnx", {(2, 1): lambda w: w[::-1]})
    path = quantized(spoilt, tmp_path / "b.onnx", fashion_images(), form)
    result = deepinv.compare(original, path, **FEW)
    name = convolutions(onnx.load(original))[2].name
    assert result.summary["verdict"] == "fail"
    assert result.summary["error_growth"][0]["layer"] == name
    assert f"grows most at {name}" in str(result)


def test_channels_that_are_only_rescaled_are_no_error(original, tmp_path):
    changes = {(0, 1): lambda w: 4 * w, (0, 2): lambda b: 4 * b, (1, 1): lambda w: w / 4}
    path = with_weights_changed(original, tmp_path / "equalised.onnx", changes)
    x = fashion_images()
    torch.testing.assert_close(
        OnnxModule(path.read_bytes())(x), OnnxModule(original.read_bytes())(x)
    )
    figures = deepinv.compare(original, path, eval_holdout=0, **FASHION).summary
    assert figures["layer_errors"] and figures["error_growth"] == []


def test_the_original_itself_passes_and_nan_fails(idx_folder):
    model = fashion.teacher()
    figures = deepinv.compare(model, model, **FEW).summary
    assert (figures["verdict"], figures["channel_error"]) == ("pass", pytest.approx(0, abs=1e-4))
    for settings in ({}, {"eval_data": idx_folder}):
        result = deepinv.compare(model, lambda x: model(x) * torch.nan, **FEW, **settings)
        assert result.summary["verdict"] == "fail"
        json.dumps(result.summary, allow_nan=False)


def test_a_result_of_deepinv_gets_the_figures_of_its_own_job(idx_folder, tmp_path):
    model = fashion.teacher()
    settings = FEW | {
        "eval_data": idx_folder,
        "eval_metric": lambda net, _: net(torch.ones(1, 1, 28, 28)).max(),
    }
    with no_exports():
        own = deepinv.prune(model, images=torch.rand(16, 1, 28, 28), steps=2, **settings)
    figures = deepinv.compare(model, own.model, **settings).summary
    assert figures["made_by"] == "pruning"
    for key in ("verdict", "fidelity", "fidelity_interval", "real_fidelity", "accuracy", "metric"):
        assert figures[key] == pytest.approx(own.summary[key], abs=1e-3), key
    own.save(tmp_path)
    exported(own.model, torch.rand(2, 1, 28, 28), tmp_path / "student.onnx", inputs=["images"])
    figures = deepinv.compare(model, tmp_path / "student.onnx", **FEW).summary
    assert (figures["made_by"], figures["feed"]) == ("pruning", "rgb_0_to_1")
    assert figures["fidelity"] == pytest.approx(own.summary["fidelity"], abs=0.01)


def test_a_much_smaller_network_gets_no_estimate():
    model = fashion.teacher()
    figures = deepinv.compare(model, tiny.teacher(), **FEW).summary
    assert (figures["made_by"], figures["fidelity"]) == ("distillation", None)


def test_deepinvs_own_student_gets_none_whatever_its_size(tmp_path):
    model = fashion.teacher()
    settings = {"images": torch.rand(8, 1, 28, 28), "steps": 1, "batch_size": 4, "jvp_kind": "none"}
    with no_exports():
        own = deepinv.distill(model, fashion.teacher(), eval_holdout=0, **settings, **FASHION)
    own.save(tmp_path)
    path = exported(model, fashion_images(), tmp_path / "student.onnx")
    for candidate in (own.model, path):
        plan = deepinv.compare(model, candidate, eval_holdout=0, **FASHION).plan
        assert plan["task"]["made_by"] == "distillation"


def test_the_exit_status_and_a_changed_file(original, tmp_path, capsys):
    path, folder = tmp_path / "1,5.onnx", tmp_path / "run"
    with_weights_changed(original, path, {(2, 1): lambda w: w[::-1]})
    words = ["task=compare", f"task.candidate={path}", "task.min_fidelity=90"]

    def status():
        with pytest.raises(SystemExit) as exit:
            train(folder, *words)
        return exit.value.code

    assert status() == 3 and summary(folder)["verdict"] == "fail"
    assert status() == 3 and "Already finished" in capsys.readouterr().out
    words.append("eval.holdout=2")
    assert status() == 3 and "scored again" in capsys.readouterr().out
    shutil.copy(original, path)
    assert status() == 2 and "what task.candidate holds has changed" in capsys.readouterr().err


def test_a_device_that_has_changed_behind_its_function(tmp_path, capsys, monkeypatch):
    (tmp_path / "device.py").write_text(
        "import os\nfrom tests.candidates import tiny_teacher\n\n"
        "def run(x):\n    return tiny_teacher(x).numpy() * int(os.environ['GAIN'])\n"
    )
    words = ["task=compare", *tiny.TEACHER, f"task.candidate={tmp_path}/device.py:run"]
    monkeypatch.setenv("GAIN", "1")
    train(tmp_path / "run", *words)
    monkeypatch.setenv("GAIN", "2")
    with pytest.raises(SystemExit):
        train(tmp_path / "run", *words)
    assert "what task.candidate holds has changed" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_file_of_4_bit_weights_is_judged_as_a_quantization(form, tmp_path):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10, bias=False))
    original = exported(network, fashion_images(), tmp_path / "float.onnx")
    quantizer = MatMulNBitsQuantizer(
        onnx.load(original), block_size=32, quant_format=QuantFormat[form]
    )
    quantizer.process()
    onnx.save(quantizer.model.model, tmp_path / "int4.onnx")
    figures = deepinv.compare(original, tmp_path / "int4.onnx", eval_holdout=0, **FASHION).summary
    assert figures["bytes"] < figures["float_bytes"] / 4
    assert figures["made_by"] == "quantization"


def test_figures_that_the_runtime_fails_to_give_do_not_cost_the_verdict(original, capsys):
    failing = mock.Mock(side_effect=Exception("[ONNXRuntimeError] : 1 : FAIL"))
    stage = "deepinv.jobs.stages.load_candidate"
    with mock.patch.multiple(stage, layer_errors=failing, module_latencies=failing):
        figures = deepinv.compare(original, original, **FEW).summary
    assert (figures["verdict"], figures["latency_ms"]) == ("pass", None)
    assert capsys.readouterr().err.count("[ONNXRuntimeError]") == 2


def test_a_job_needs_a_candidate(refused):
    refused("needs the file or function to judge as task.candidate", "task=compare")


def _equals_one_process(path):
    model = fashion.teacher()
    shared, alone = (deepinv.compare(model, path, **FEW, sync=sync) for sync in (True, False))
    assert shared.summary["world_size"] == 3
    assert shared.summary["verdict"] == alone.summary["verdict"]
    assert shared.summary["channel_error"] == pytest.approx(alone.summary["channel_error"], rel=0.2)


def test_several_ranks(ranks, original, tmp_path):
    path = quantized(original, tmp_path / "int8.onnx", fashion_images())
    ranks.run(_equals_one_process, path)


def _guess_differently():
    model, is_first = fashion.teacher(), dist.get_rank() == 0
    settings = {"eval_holdout": 0, **FASHION}
    feeding = "rgb_0_to_1" if is_first else "as_original"
    with mock.patch("deepinv.jobs.candidate_plan._likely_feeding", return_value=feeding):
        assert deepinv.compare(model, model, **settings).plan["task"]["feed"] == "rgb_0_to_1"
    finding = Finding("logits" if is_first else "unclear", "by rounding")
    with (
        mock.patch("deepinv.models.output_guess._evidence", return_value=finding),
        pytest.raises(UserError, match=r"classification or regression on rank 1\. Give output$"),
    ):
        deepinv.compare(model, model, **settings)


def test_ranks_share_the_first_ones_feeding_and_refuse_other_differences(ranks):
    ranks.run(_guess_differently)
