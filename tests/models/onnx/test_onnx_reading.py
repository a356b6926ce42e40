"""ONNX files as caches, optimisers and other fields leave them."""

import onnx
import pytest
import torch
from onnx import helper

import deepinv
from deepinv.errors import UserError
from deepinv.evaluation.fidelity import Agreement
from deepinv.evaluation.intervals import Interval
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.models.onnx import graphs
from deepinv.models.onnx.files import read_model
from deepinv.models.onnx.fused import unfused
from deepinv.models.onnx.runtime import Level, OnnxModule, open_session
from deepinv.models.outputs.raw import Raw
from tests.compression.quantization.graphs import build, residual
from tests.vendor import vendor_file

IMAGES = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SHORT = {"mean": 0, "std": 1, "images": IMAGES, "eval_holdout": 0, "progress": False}


def saved(folder, model):
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def with_external_data(folder):
    folder.mkdir()
    options = {"location": "weights", "size_threshold": 0}
    onnx.save(residual(), folder / "net.onnx", save_as_external_data=True, **options)
    return folder / "net.onnx"


@pytest.mark.parametrize("links", [["net.onnx", "weights"], ["net.onnx"]])
def test_weights_behind_links_are_loaded(tmp_path, links):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in links:
        blob = f"{name}-hash" if len(links) > 1 else name
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert read_model(tmp_path / "snapshot/net.onnx") == residual()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "lost", "belong in lost beside it"),
        ("location", "../model/weights", "outside its folder"),
        ("length", str(10**6), "cut short"),
        ("length", str(3 * 10**9), "3.0 GB with its weights.* up to 2 GB"),
    ],
)
def test_weights_that_cannot_be_loaded_are_named(tmp_path, key, value, message):
    path = with_external_data(tmp_path / "model")
    model = onnx.load(path, load_external_data=False)
    entries = {entry.key: entry for entry in model.graph.initializer[0].external_data}
    entries[key].value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match=message):
        deepinv.quantize(path, **SHORT)


@pytest.mark.parametrize(
    "inputs",
    [
        "float[N,T] x, float[2,N,128] state",
        "float[1,257,1,2] x, float[2,1,16,16,33] state",
        "float[N,80,3000] x",
    ],
)
def test_a_model_of_audio_is_refused_as_such(tmp_path, inputs):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ y = Relu(x) }}")
    with pytest.raises(UserError, match=r"no image model, since it takes x.* audio"):
        deepinv.quantize(saved(tmp_path, model), mean=0, std=1)


def test_a_classifier_that_lists_its_names_as_characters_is_read_as_a_classifier(tmp_path):
    model = residual()
    helper.set_model_props(model, {"character": "0\n90\n180\n270\nnone"})
    result = deepinv.quantize(saved(tmp_path, model), **SHORT | {"eval_holdout": 8})
    assert result.model.kind.name == "classification"
    answers = [answer for row in result.report.verdict.changes for answer in row[1:]]
    names = {answer.caption.partition(",")[0] for answer in answers}
    assert names and names <= {"0", "90", "180", "270", "none"}


def optimised(folder):
    model = build(
        """a = Conv(x, wa) ar = Relu(a) b = Conv(ar, wb) bc = Clip(b, low, high)
        c = Conv(bc, wc) cl = LeakyRelu<alpha=0.3>(c) d = Conv(cl, wd) s = Sigmoid(d) e = Mul(d, s)
        f = Flatten(e) g = Gemm(f, wg) gh = HardSigmoid<alpha=0.4, beta=0.3>(g)
        m = MatMul(gh, wm) y = Mul(m, high)""",
        opset=17,
        **{"wa": (8, 3, 3, 3), "wb": (8, 8, 1, 1), "wc": (8, 8, 1, 1), "wd": (2, 8, 3, 3)},
        **{"wg": (32, 8), "wm": (8, 4), "low": -0.1, "high": 0.7},
    )
    open_session(model.SerializeToString(), Level.ORT_ENABLE_EXTENDED, save_as=folder / "net.onnx")
    return model, folder / "net.onnx"


def test_a_file_that_onnx_runtime_optimised_is_unfused_and_quantized(tmp_path):
    original, path = optimised(tmp_path)
    fused = onnx.load(path)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in fused.graph.node}
    plain = unfused(fused)
    assert not any(node.domain for node in plain.graph.node)
    expected = OnnxModule(original.SerializeToString())(IMAGES)
    torch.testing.assert_close(OnnxModule(plain.SerializeToString())(IMAGES), expected)
    result = deepinv.quantize(path, **SHORT)
    assert result.summary["quantized_convolutions"] == result.summary["convolutions"] == 4
    assert (result.model(IMAGES) - expected).norm() < 0.05 * expected.norm()


def test_a_file_in_one_processors_layout_is_refused(tmp_path):
    open_session(residual().SerializeToString(), save_as=tmp_path / "net.onnx")
    if not any("nchwc" in node.domain for node in onnx.load(tmp_path / "net.onnx").graph.node):
        pytest.skip("ONNX Runtime has no layout for this processor")
    with pytest.raises(UserError, match="optimiser saved this file in a layout"):
        deepinv.quantize(tmp_path / "net.onnx", **SHORT)


def test_convolutions_that_all_lie_in_branches_are_refused(tmp_path):
    branch = "g () => (float[N,2,8,8] {0}) {{ {0} = Conv(x, w) }}"
    model = build(
        f"""total = ReduceSum<keepdims=0>(x) is_lit = Greater(total, zero)
        a = If<then_branch={branch.format("b")}, else_branch={branch.format("c")}>(is_lit)
        f = Flatten(a) y = Gemm(f, head)""",
        w=(2, 3, 1, 1),
        head=(128, 4),
        zero=0.0,
    )
    with pytest.raises(UserError, match="none of its convolutions can be quantized"):
        deepinv.quantize(saved(tmp_path, model), **SHORT)


@pytest.mark.parametrize(("bits", "answer"), [((8, 32), "pass"), ((32, 32), "fail")])
def test_a_file_in_which_nothing_was_quantized_does_not_pass(bits, answer):
    perfect, zero = Interval(100, 100, 100), Interval(0, 0, 0)
    held_out = Agreement(perfect, error=zero, side_error=zero, images=32)
    evidence = Evidence(held_out, layer_bits=dict(zip("ab", bits, strict=True)))
    assert decide(evidence, Raw(), tolerance=3).answer == answer


def test_the_users_own_file_is_timed_on_one_thread_whatever_the_job_has(tmp_path, monkeypatch):
    timed = []

    def recording(file, *level, **options):
        session = open_session(file, *level, **options)
        timed.append((file, session.get_session_options().intra_op_num_threads))
        return session

    monkeypatch.setattr(graphs, "open_session", recording)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    path = vendor_file(tmp_path, 9)  # whose weights are inputs, so that no runtime folds them
    result = deepinv.quantize(path, **SHORT | {"images": torch.rand(8, 3, 8, 12)})
    assert timed[-2:] == [(result.model.file, 1), (path.read_bytes(), 1)]
    assert result.summary["float_bytes"] == path.stat().st_size
