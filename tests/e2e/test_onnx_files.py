"""Jobs on ONNX files."""

import re

import numpy as np
import onnx
import pytest
import torch

import deepinv
from deepinv.compression.quantization.quantizer import Quantizer
from deepinv.errors import UserError
from deepinv.models.onnx.runtime import open_session
from tests.commands import summary, train
from tests.vendor import FILES, bytes_and_a_factor

SHORT = {"images": 8, "steps": 2, "eval_holdout": 8, "progress": False}


def saved(folder, model, name="net.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def test_a_file_without_a_gradient_is_quantized_and_says_why_it_cannot_be_inverted(
    tmp_path, capsys
):
    path = saved(tmp_path, FILES["space_to_depth"](), "model.onnx")
    before = path.read_bytes()
    result = deepinv.quantize(str(path), mean=0, std=1, opset=17, **SHORT | {"progress": True})
    assert "It has no gradient, because" in capsys.readouterr().err
    assert result.summary["opset"] == 17 and result.summary["logit_error"] < 0.05
    with pytest.raises(UserError, match="would overwrite the source"):
        result.save(tmp_path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    with pytest.raises(UserError, match="the SpaceToDepth node b"):
        deepinv.invert(path, 2, mean=0, std=1)


def test_bytes_and_a_second_input_stay_inputs_of_the_file(tmp_path):
    model = bytes_and_a_factor()
    words = ["model=onnx", f"model.weights={saved(tmp_path, model)}", "model.inputs={factor:2}"]
    train(tmp_path / "run", "task=quantize", "task.images=16", "task.steps=2", *words)
    quantized = onnx.load(tmp_path / "run/model.onnx")
    assert quantized.graph.input == model.graph.input
    assert summary(tmp_path / "run")["opset"] == 13
    pixels = np.random.default_rng(0).integers(64, 192, (2, 3, 8, 8), np.uint8)
    values = {"x": pixels, "factor": np.array([[0.5], [7]], np.float32)}
    own, true = (
        open_session(k.SerializeToString()).run(None, values)[0] for k in (quantized, model)
    )
    assert np.linalg.norm(own - true) < 0.05 * np.linalg.norm(true)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": 1, "mean": 0, "std": 1}, "takes uint8, but"),
        ({"mean": 128, "std": 1}, "takes uint8, but"),
        ({"weight_bits": 4, "opset": 17}, "opset=17 has no 4-bit type"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(tmp_path, settings, message):
    path = saved(tmp_path, bytes_and_a_factor())
    with pytest.raises(UserError, match=message):
        deepinv.quantize(path, inputs={"factor": torch.ones(1)}, **settings)


@pytest.mark.parametrize(
    ("mark", "attempts"), [(50, ["light"]), (100, ["light", "full", "utmost"])]
)
def test_a_job_starts_light_and_goes_on_only_while_it_is_short(
    tmp_path, monkeypatch, mark, attempts
):
    made, fit = [], Quantizer.fit
    monkeypatch.setattr(Quantizer, "fit", lambda *all: made.append(all[-1]) or fit(*all))
    path, fed = saved(tmp_path, FILES["weights_in_nodes"]()), {"input_size": (3, 66, 66)}
    result = deepinv.quantize(
        path, mean=0.5, std=0.5, output="raw", min_fidelity=mark, **fed, **SHORT
    )
    assert result.plan["synthesis"]["source"] == "drawn"
    assert made == attempts and result.summary["attempt"] in attempts


def test_the_report_spells_a_recognisers_strings_with_the_files_characters(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, (4, 1))
    network = torch.nn.Sequential(*layers, torch.nn.Flatten(1, 2), torch.nn.Linear(8, 4))
    path, x = tmp_path / "net.onnx", torch.rand(1, 3, 16, 32)
    torch.onnx.export(network, (x,), path, dynamo=False)
    onnx.helper.set_model_props(graph := onnx.load(path), {"character": "p\nq"})
    onnx.save(graph, path)
    deepinv.quantize(path, mean=0.5, std=0.01, steps=1, eval_holdout=8).save(tmp_path / "out")
    strings = re.findall("“(.*?)”", (tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert {"p", "q"} & set("".join(strings)) and set("".join(strings)) <= set("pq ")


def test_a_folded_detector_is_judged_on_its_merits(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(8, 6, 2, 2)
    layers[2].weight.data *= 20
    layers[2].bias.data -= 7
    path, x = tmp_path / "net.onnx", torch.rand(1, 3, 72, 72)
    torch.onnx.export(torch.nn.Sequential(*layers, torch.nn.Sigmoid()), (x,), path, dynamo=False)
    fed = {"mean": 0.5, "std": 0.25, "output": "raw"}
    assert (
        deepinv.quantize(path, **fed, **SHORT | {"eval_holdout": 16}).summary["verdict"] == "pass"
    )
    dark = torch.full((8, 3, 72, 72), 0.5) + 0.01 * torch.rand(8, 3, 72, 72)
    clipped = SHORT | {"images": dark, "steps": None, "eval_holdout": 16}
    assert deepinv.quantize(path, **fed, **clipped).summary["verdict"] == "fail"
