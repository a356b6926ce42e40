"""A user's doc strings and metadata are copied, and an exporter's are dropped."""

import onnx
import pytest

import deepinv
from deepinv.models.onnx.export import simplify
from tests.compression.quantization.graphs import build, fit

TEXTS = [
    '["/animal/dog","/toy/dog"]',
    "+-/*=()\\%",
    "{0: 'cat/dog', 1: '/m/01g317'}\n/\n\\\nhttps://example.org/license/text",
    r"C:\classes\dog, \\server\share\cat, /usr/share/dict/words",
    " 犬\t\r\n",
]
TRACES = [
    "/home/ann/net.py(7): forward\n/home/ann/train.py(20): <module>\n",
    "<ipython-input-3-ann>(12): forward",
    'File "/home/ann lee/net.py", line 7, in forward\n    return secret(x)',
    r"C:\Users\ann\net.py:7:11",
    "converted from /home/ann/saved_model",
]


def small(opset=21):
    return build("a = Conv(x, w)  b = Relu(a)  y = Flatten(b)", w=(2, 3, 1, 1), opset=opset)


def inner_parts(model):
    nodes = [node for node in model.graph.node if node.name in ("a", "b")]
    return [model.graph, *model.graph.input, *model.graph.output, *nodes]


def notes(model):
    return [
        (part.doc_string, [entry.SerializeToString() for entry in part.metadata_props])
        for part in (model, *inner_parts(model))
    ]


@pytest.mark.parametrize(("opset", "bits"), [(11, 8), (21, 8), (13, 4)])
def test_a_users_notes_reach_the_quantized_file_byte_for_byte(opset, bits):
    model = small(opset)
    model.graph.name = "/models/dog"
    for index, part in enumerate([model, *inner_parts(model)]):
        part.doc_string = TEXTS[index % len(TEXTS)]
        for key, text in zip("zyxwv", TEXTS, strict=True):
            part.metadata_props.add(key=key, value=text)
    model.metadata_props.add(key="pkg.source", value=TRACES[0])
    model.metadata_props.add().ParseFromString(b"\x0a\x03gbk\x12\x02\xb9\xb7")  # not UTF-8
    quantized = onnx.load_from_string(fit(model, bits).file)
    assert notes(quantized) == notes(model)
    assert quantized.graph.name == "/models/dog"


@pytest.mark.parametrize("trace", TRACES)
def test_an_exporters_notes_are_dropped_from_beside_the_users(trace):
    model, clean = small(), small()
    for part in (*inner_parts(model), *model.graph.initializer):
        part.doc_string = trace
        part.metadata_props.add(key="pkg.torch.onnx.fx_node", value="%secret = ann(x)")
        part.metadata_props.add(key="namespace", value=": ann.Net/secret")
        part.metadata_props.add(key="origin", value=trace)
    for part in (*inner_parts(model), *inner_parts(clean)):
        part.metadata_props.add(key="unit", value="/m/s")
    assert simplify(model) == simplify(clean)
    assert notes(simplify(model)) == notes(clean)


def test_a_trace_inside_a_branch_is_dropped():
    model = build(
        """total = ReduceSum<keepdims=0>(x)  bright = Greater(total, zero)
        y = If<then_branch = a () => (float[N,3,8,8] p) { p = Relu(x) },
               else_branch = b () => (float[N,3,8,8] q) { q = Neg(x) }>(bright)""",
        "float[N,3,8,8] y",
        zero=0.0,
    )
    model.graph.node[-1].attribute[0].g.node[0].doc_string = TRACES[0]
    assert b"/home/ann" not in simplify(model).SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "output"),
    [("Identity(b)", "float[N,2,8,8] y"), ("ArgMax<axis=1>(b)", "int64[N,1,8,8] y")],
)
def test_a_job_writes_the_users_metadata(last, output, tmp_path):
    model = build(f"a = Conv(x, w)  b = Relu(a)  y = {last}", output, w=(2, 3, 1, 1))
    for part in (model, *inner_parts(model)):
        part.doc_string = TEXTS[3]
        part.metadata_props.add(key="alphabet", value=TEXTS[1])
        part.metadata_props.add(key="labels", value=TEXTS[0])
    onnx.save(model, tmp_path / "net.onnx")
    short = {"images": 8, "steps": 1, "eval_holdout": 0, "progress": False}
    deepinv.quantize(tmp_path / "net.onnx", mean=0.5, std=0.5, **short).save(tmp_path / "result")
    assert notes(onnx.load(tmp_path / "result/model.onnx")) == notes(model)
