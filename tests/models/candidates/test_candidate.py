"""Each form of candidate gives the original's outputs, and other inputs or outputs are refused."""

import sys
from contextlib import ExitStack
from types import ModuleType

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from deepinv.errors import UserError
from deepinv.jobs.candidate_plan import candidate_of
from deepinv.jobs.keywords import request_of
from deepinv.jobs.networks import Networks
from deepinv.jobs.plan import outline
from deepinv.jobs.probes import Probes
from deepinv.models.candidates.openvino_file import import_openvino
from deepinv.modules.outputs import tensors_of
from deepinv.synthesis.guidance import Guidance
from tests.candidates import exported, linear_tflite, quantized
from tests.commands import cpu_context

SIZE = (3, 4, 6)
IMAGES = torch.rand(5, *SIZE, generator=torch.Generator().manual_seed(1))
X = (IMAGES - 0.5) / 0.25


class Wrapped(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, x, *more):
        return self.function(self.network, x, *more)


def opened(model, candidate, size=SIZE, **settings):
    modules = {"model": model} if isinstance(model, nn.Module) else {}
    settings |= {} if modules else {"model": {"source": "onnx", "weights": model}}
    request = request_of(
        "compare",
        {"candidate": candidate, "input_size": size, "mean": 0.5, "std": 0.25, **settings},
    )
    context = cpu_context()
    outlined = outline(request, modules, context.world.device, is_double=False)
    with ExitStack() as cleanup:
        networks = Networks(outlined, modules, context, cleanup)
        request.task.load_networks(outlined, networks)
    return candidate_of(request.task, Probes(networks, Guidance(networks.model, None), context))


def check_answers(candidate, expected, tolerance=1e-4, images=IMAGES):
    with torch.no_grad():
        found = tensors_of(candidate.for_user()(images))
    torch.testing.assert_close(found, tensors_of(expected), rtol=0, atol=tolerance)


@pytest.fixture
def classifier():
    network = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(72, 7))
    network[2].weight.data *= 8
    return network.eval()


@pytest.fixture
def two_maps():
    return Wrapped(nn.Conv2d(3, 7, 1), lambda conv, x: tuple(conv(x).split([2, 5], 1)))


@pytest.mark.parametrize("batch", [0, 1, 3])
@pytest.mark.parametrize("is_nhwc", [False, True])
def test_an_onnx_file_may_fix_its_batch_and_take_nhwc(batch, is_nhwc, classifier, tmp_path):
    network, example = classifier, X[: batch or 2]
    if is_nhwc:
        network = Wrapped(classifier, lambda net, x: net(x.permute(0, 3, 1, 2)))
        example = example.permute(0, 2, 3, 1)
    path = exported(network, example, tmp_path / "other.ONNX", is_fixed=batch > 0)
    check_answers(opened(classifier, path), classifier(X))


def test_a_file_in_float16(classifier, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(exported(classifier, X, tmp_path / "float.onnx")))
    onnx.save(half, tmp_path / "half.onnx")
    check_answers(opened(classifier, tmp_path / "half.onnx"), classifier(X), 0.02)


def test_a_program_in_a_file(classifier, tmp_path):
    torch.export.save(torch.export.export(classifier, (X[:2],)), tmp_path / "net.pt2")
    path = (tmp_path / "net.pt2").rename(tmp_path / "net.PT2")
    check_answers(opened(classifier, path), classifier(X))


@pytest.mark.parametrize("in_integers", [False, True])
@pytest.mark.parametrize("with_softmax", [False, True])
def test_a_tflite_file(in_integers, with_softmax, classifier, tmp_path):
    pytest.importorskip("ai_edge_litert")
    options = {"in_integers": in_integers, "with_softmax": with_softmax}
    candidate = opened(
        classifier, linear_tflite(tmp_path / "a.tflite", classifier[2], SIZE, **options)
    )
    check_answers(candidate, classifier(X), 0.3 if in_integers else 1e-4)
    assert candidate.runtime.weights == 7 * 72


def saved_for_openvino(source, path):
    try:
        openvino = import_openvino()
    except UserError:
        pytest.skip("needs openvino")
    openvino.save_model(openvino.Core().read_model(source), path, compress_to_fp16=False)
    return path


def test_the_files_of_openvino(classifier, tmp_path):
    path = saved_for_openvino(exported(classifier, X, tmp_path / "a.onnx"), tmp_path / "a.xml")
    check_answers(opened(classifier, path.rename(tmp_path / "a.XML")), classifier(X))
    (tmp_path / "a.bin").unlink()
    with pytest.raises(UserError, match=r"belong in a\.bin"):
        opened(classifier, tmp_path / "a.XML")


def test_openvino_loads_without_its_telemetry(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text("")
    (tmp_path / "openvino.py").write_text(
        "try:\n    import openvino_telemetry\n    reports = True\n"
        "except ImportError:\n    reports = False\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "openvino", ModuleType("to be put back"))
    del sys.modules["openvino"]
    assert not import_openvino().reports and "openvino_telemetry" not in sys.modules


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("a.xml", "openvino", "openvino"), ("a.tflite", "ai_edge_litert", "litert")],
)
def test_a_missing_runtime_names_its_extra(name, package, extra, classifier, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=rf"deepinv-stats\[{extra}\]"):
        opened(classifier, tmp_path / name)


def test_a_device_may_drop_the_batch_and_reuse_its_memory(classifier):
    memory = np.zeros(7, np.float32)

    def device(x):
        memory[:] = classifier(x)[0].numpy()
        x.zero_()
        return [memory]

    check_answers(opened(classifier, device), classifier(X))


def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was(classifier):
    twin = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(72, 7)).double()
    twin.load_state_dict(classifier.state_dict())
    check_answers(opened(classifier, twin), classifier(X))
    assert twin[1].training and twin[2].weight.requires_grad


def test_outputs_are_paired_by_shape_in_any_order_and_layout(two_maps):
    def candidate(x):
        return [y.permute(0, 2, 3, 1) for y in reversed(two_maps(x))]

    check_answers(opened(two_maps, candidate), two_maps(X))


def test_outputs_of_one_shape_are_paired_by_name(tmp_path):
    halves = Wrapped(nn.Conv2d(3, 4, 1), lambda conv, x: conv(x).chunk(2, 1))
    swapped = Wrapped(halves, lambda net, x: net(x)[::-1])
    original = exported(halves, X, tmp_path / "a.onnx", outputs=["left", "right"])
    candidate = exported(swapped, X, tmp_path / "b.onnx", outputs=["right", "left"])
    check_answers(opened(original, candidate), halves(X))


def test_a_cubic_map_has_the_layout_of_the_input(tmp_path):
    conv, images = nn.Conv2d(3, 4, 1), IMAGES[..., :4]
    nhwc = Wrapped(conv, lambda net, x: net(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    path = exported(nhwc, images.permute(0, 2, 3, 1), tmp_path / "a.onnx")
    check_answers(opened(conv, path, (3, 4, 4)), conv(X[..., :4]), images=images)


def test_other_inputs_get_the_originals_values(classifier, tmp_path):
    scaled = Wrapped(classifier, lambda net, x, gain: net(x) * gain)
    path = exported(scaled, (X, torch.ones(5, 1)), tmp_path / "a.onnx", inputs=["x", "gain"])
    check_answers(opened(path, path, inputs={"gain": [3]}), 3 * classifier(X))
    with pytest.raises(UserError, match=r"inputs are not .* and gain of shape \[any, 1\]"):
        opened(classifier, path)


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_last_softmax_may_be_added_or_left_out(ending, classifier):
    ended = nn.Sequential(classifier, ending)
    check_answers(opened(classifier, ended), classifier(X))
    check_answers(opened(ended, classifier), ended(X))


def test_logits_too_low_for_an_added_softmax_are_no_error(classifier):
    classifier[2].bias.data[0] = -200
    ended = nn.Sequential(classifier, nn.Softmax(1))
    check_answers(opened(classifier, ended, output="classification"), classifier(X))


def test_a_last_sigmoid_may_be_left_out_but_not_added(classifier):
    ended = nn.Sequential(classifier, nn.Sigmoid())
    check_answers(opened(ended, classifier), ended(X))
    with pytest.raises(UserError, match="as after a sigmoid"):
        opened(classifier, ended, output="multilabel")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_rounded_softmax_is_read_before_its_rounding(form, classifier, tmp_path):
    ended = Wrapped(classifier, lambda net, x: net(x)[:, None].softmax(2).reshape(-1, 7))
    original = exported(ended, X, tmp_path / "a.onnx")
    candidate = opened(original, quantized(original, tmp_path / "b.onnx", X, form))
    found = candidate(IMAGES)
    torch.testing.assert_close(found, classifier(X).log_softmax(1), rtol=0, atol=0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y[:, :5], r"returns a tensor of shape \[1, 5\], .* shape \[images, 7\]"),
        (lambda y: (y, y), r"returns 0 of shape \[1, 7\] and 1 of"),
        (lambda y: y.to(torch.int8), r"shape \[1, 7\] in int8"),
        (lambda y: None, "returns no tensor"),
        (lambda y: y.softmax(1).round(decimals=2), "probabilities that are rounded"),
        (lambda y: 1 / 0, "fails in Python: ZeroDivisionError"),
    ],
)
def test_other_outputs_are_refused(change, message, classifier):
    with pytest.raises(UserError, match=message):
        opened(classifier, lambda x: change(classifier(x)))


def test_other_inputs_are_refused(classifier, tmp_path):
    path = exported(classifier, X.transpose(2, 3), tmp_path / "a.onnx")
    with pytest.raises(UserError, match=r"x of shape \[any, 3, 6, 4\], .* size \[3, 4, 6\]"):
        opened(classifier, path)
    of_bytes = Wrapped(classifier, lambda net, x: net(x.float()))
    path = exported(of_bytes, X.byte(), tmp_path / "b.onnx")
    with pytest.raises(UserError, match=r"takes uint8 .* floats from -2 to 2"):
        opened(classifier, path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.onnx", "DecodeError"),
        ("a.pt2", "BadZipFile"),
        ("a.pth", r"a candidate is an \.onnx"),
        ("../missing.onnx", "no such file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, message, classifier, tmp_path):
    (tmp_path / name.replace("../missing", "a")).write_text("<html> not a model")
    with pytest.raises(UserError, match=f"^candidate=.*{name}: .*{message}"):
        opened(classifier, tmp_path / name)


def test_only_a_file_like_deepinvs_own_is_given_plain_images(classifier, tmp_path, capsys):
    normalising = Wrapped(classifier, lambda net, x: net((x - 0.5) / 0.25))
    for network in (normalising, classifier):
        path = exported(network, X, tmp_path / "a.onnx", inputs=["images"])
        check_answers(opened(classifier, path), classifier(X))
    path = exported(normalising, X, tmp_path / "b.onnx")
    check_answers(opened(classifier, path), normalising(X))
    assert "set feed=rgb_0_to_1" in capsys.readouterr().err
    check_answers(opened(classifier, path, feed="rgb_0_to_1"), classifier(X))


@pytest.fixture
def labeller(classifier, tmp_path):
    network = Wrapped(classifier, lambda net, x: net(x).argmax(1))
    return exported(network, X, tmp_path / "labels.onnx")


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "OpenVINO"])
def test_a_candidate_with_the_originals_tail_is_read_before_it(
    form, classifier, labeller, tmp_path
):
    if form == "OpenVINO":
        path = saved_for_openvino(labeller, tmp_path / "b.xml")
    else:
        path = quantized(labeller, tmp_path / "b.onnx", X, form)
    candidate = opened(labeller, path)
    torch.testing.assert_close(candidate(IMAGES), classifier(X), rtol=0, atol=0.3)
    check_answers(candidate, classifier(X).argmax(1))


def test_a_tail_may_be_left_out_but_not_changed(classifier, labeller, tmp_path):
    assert not opened(labeller, classifier).keeps_tail
    changed = Wrapped(classifier, lambda net, x: net(x).argmin(1))
    with pytest.raises(UserError, match="100% of y comes out differently"):
        opened(labeller, exported(changed, X, tmp_path / "b.onnx"))
    with pytest.raises(UserError, match="give the candidate without them"):
        opened(labeller, lambda x: classifier(x).argmax(1))


def test_a_batch_on_another_axis_stays_there(tmp_path):
    steps_first = Wrapped(nn.Conv2d(3, 7, 1), lambda conv, x: conv(x).flatten(2).permute(2, 0, 1))
    path = exported(steps_first, X, tmp_path / "a.onnx")
    check_answers(opened(path, path), steps_first(X))
