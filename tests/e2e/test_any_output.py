"""Files and detectors that end by selecting, sorting, rounding or transposing."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import deepinv
from deepinv.images.folders import to_picture
from deepinv.models.onnx import tail
from deepinv.models.onnx.runtime import open_session
from deepinv.modules.outputs import tensors_of
from tests.commands import no_exports
from tests.compression.quantization.graphs import build

IMAGES = torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SHORT = {"mean": 0, "std": 1, "images": IMAGES, "eval_holdout": 8, "progress": False}
FEATURES = "a = Conv<pads=[1,1,1,1]>(x, wa) r = Relu(a) maps = Conv(r, wb)"
BOXES = """rows = Reshape(maps, flat) head = Sigmoid(rows)
    corners = Slice(head, zero, four, one) turned = Transpose<perm=[0,2,1]>(corners)
    boxes = Add(turned, cells) scores = Slice(head, four, six, one)"""
SUPPRESSED = f"""{BOXES} kept = NonMaxSuppression(boxes, scores, most, half, half)
    places = Gather<axis=1>(kept, two) all = Squeeze(boxes, zero) y = Gather(all, places)"""
CONSTANTS = {
    "wa": (8, 3, 3, 3),
    "wb": (6, 8, 1, 1),
    "wc": (6, 6),
    "flat": [0, 6, 64],
    "cells": 2 * np.arange(64.0)[:, None] + np.array([0.0, 0, 1, 1]),
    "zero": [0],
    "one": [1],
    "two": 2,
    "first": 0,
    "four": [4],
    "five": [5],
    "six": [6],
    "most": [64],
    "half": [0.5],
    "white": 255.0,
}
# The nodes after `maps`, the file's outputs, and the tensors that a job should measure.
ENDINGS = {
    "suppression": (SUPPRESSED, "float[K,4] y, int64[K,3] kept", ["head"]),
    "labels": ("y = ArgMax<axis=1, keepdims=0>(maps)", "int64[N,8,8] y", ["maps"]),
    "labels beside their scores": (
        "y = ArgMax<axis=1, keepdims=0>(maps)",
        "int64[N,8,8] y, float[N,6,8,8] maps",
        ["maps"],
    ),
    "labels of one image": (
        "image = Gather(maps, first) y = ArgMax<axis=0, keepdims=0>(image)",
        "int64[8,8] y",
        ["image"],
    ),
    "labels in the shape of an inner map": (
        "rows = Reshape(maps, flat) best = ArgMax<axis=1>(rows) size = Shape(a)"
        "sides = Slice(size, one, four) all = Concat<axis=0>(one, sides) "
        "wide = Tile(best, repeats) y = Reshape(wide, all)",
        "int64[1,8,8,8] y",
        ["rows"],
    ),
    "bytes": (
        "s = Sigmoid(maps) p = Mul(s, white) q = Round(p) y = Cast<to=2>(q)",
        "uint8[N,6,8,8] y",
        ["p"],
    ),
    "sorted rows": (
        f"{BOXES} best = ReduceMax<axes=[1], keepdims=0>(scores) top, order = TopK(best, five)"
        "places = Squeeze(order, zero) y = Gather<axis=1>(boxes, places)",
        "float[1,5,4] y, float[1,5] top",
        ["head"],
    ),
    "rows that are sorted before a layer": (
        "rows = Reshape(maps, flat) best = ReduceMax<axes=[1], keepdims=0>(rows)"
        "top, order = TopK(best, five) places = Squeeze(order, zero)"
        "chosen = Gather<axis=2>(rows, places) turned = Transpose<perm=[0,2,1]>(chosen)"
        "y = MatMul(turned, wc)",
        "float[1,5,6] y",
        ["rows"],
    ),
    "the best of all scores": (
        "s = Sigmoid(maps) row = Flatten(s) y, order = TopK(row, five)",
        "float[N,5] y",
        ["s"],
    ),
    "time first": (
        "rows = Reshape(maps, flat) y = Transpose<perm=[2,0,1]>(rows)",
        "float[64,N,6] y",
        None,
    ),
    "a list": ("y = SequenceConstruct(maps)", "seq(float[N,6,8,8]) y", ["maps"]),
    "a comparison between layers": (
        "is_high = Greater(maps, half) gated = Where(is_high, maps, half) y = Conv(gated, wd)",
        "float[N,2,8,8] y",
        None,
    ),
}


def file_with(ending, batch=1):
    nodes, outputs, _ = ENDINGS[ending]
    constants = CONSTANTS | {"repeats": [1, 8, 1], "wd": (2, 6, 1, 1)}
    used = {name: value for name, value in constants.items() if name in FEATURES + nodes}
    return build(f"{FEATURES} {nodes}", outputs, batch, opset=13, **used)


def run(model, images):
    return open_session(model.SerializeToString()).run(None, {"x": images.numpy()})


def quantized(folder, model, **settings):
    onnx.save(model, folder / "net.onnx")
    return deepinv.quantize(folder / "net.onnx", **SHORT | settings)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_cut_is_at_the_last_float_tensors_and_joining_undoes_it(ending):
    model = file_with(ending)
    parts = tail.cut(model)
    assert (parts and parts.measured) == ENDINGS[ending][2]
    if parts is not None:
        joined = tail.join(parts.body, parts.tail)
        onnx.checker.check_model(joined, full_check=True)
        assert Counter(node.op_type for node in joined.graph.node)["Conv"] == 2
        np.testing.assert_equal(run(joined, IMAGES[:1]), run(model, IMAGES[:1]))


@pytest.mark.parametrize(
    ("ending", "batch"),
    [
        ("labels beside their scores", "N"),
        ("labels", 2),
        ("labels of one image", "N"),
        ("labels in the shape of an inner map", 1),
        ("bytes", 1),
        ("time first", "N"),
        ("time first", 2),
    ],
)
def test_the_result_returns_what_the_file_did(tmp_path, ending, batch):
    model = file_with(ending, batch)
    result = quantized(tmp_path, model)
    small = onnx.load_from_string(result.model.file)
    assert (small.graph.input, small.graph.output) == (model.graph.input, model.graph.output)
    assert result.summary["quantized_convolutions"] == 2
    images = IMAGES[: 2 if batch == "N" else batch]
    found, expected = run(small, images)[0], run(model, images)[0]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    limit = {"bytes": 2, "time first": 0.05}.get(ending, 0)
    assert np.mean(abs(found.astype(float) - expected) <= limit) > 0.9
    np.testing.assert_equal(tensors_of(result.model(images))[0].numpy(), found)
    if batch != "N":  # more images than the file takes are joined along their own axis
        axis = 1 if ending == "time first" else 0
        more = result.model(torch.cat((images, images, images[:1]))).numpy()
        np.testing.assert_equal(more, np.concatenate((found, found, found.take([0], axis)), axis))


@pytest.mark.parametrize("weight_bits", [8, 4])
def test_suppressed_boxes_are_judged_as_the_bare_head_is(tmp_path, weight_bits):
    model = file_with("suppression")
    result = quantized(tmp_path, model, weight_bits=weight_bits)
    bare = quantized(tmp_path, tail.with_outputs(model, ["head"]), weight_bits=weight_bits)
    assert result.summary["fidelity"] == bare.summary["fidelity"]
    small = onnx.load_from_string(result.model.file)
    assert small.graph.output == model.graph.output
    for image, (_, kept) in zip(IMAGES[:3], result.model(IMAGES[:3]), strict=True):
        expected = {tuple(row) for row in run(model, image[None])[1]}
        found = {tuple(row) for row in kept.tolist()}
        assert len(found & expected) > 0.9 * len(found | expected)


def test_the_order_of_rows_does_not_count_and_a_metric_sees_them(tmp_path):
    shapes = []

    def metric(model, folder):
        shapes.append([y.shape for y in model(IMAGES[:2])])
        return 1.0

    (tmp_path / "real").mkdir()
    to_picture((255 * IMAGES[0]).byte()).save(tmp_path / "real/0.png")
    model = file_with("sorted rows")
    result = quantized(tmp_path, model, eval_metric=metric, eval_data=tmp_path / "real")
    assert result.summary["fidelity"] > 90
    assert shapes == [[(2, 5, 4), (2, 5)]] * 2


def test_a_list_stays_a_list(tmp_path):
    model = file_with("a list")
    (found,), ((expected,),) = quantized(tmp_path, model).model(IMAGES[:1]), run(model, IMAGES[:1])
    np.testing.assert_allclose(found, expected, atol=0.05)


def small_detector(name):
    detection = pytest.importorskip("torchvision").models.detection
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU())
    backbone.out_channels = [32] if name == "SSD" else 32
    if name == "SSD":
        anchors = detection.anchor_utils.DefaultBoxGenerator([[2]])
        return detection.ssd.SSD(backbone, anchors, (8, 8), 3, score_thresh=0.3).eval()
    anchors = detection.anchor_utils.AnchorGenerator(((4,),), ((1.0,),))
    head = detection.retinanet.RetinaNetHead(32, 1, 3)
    head.classification_head.conv = head.regression_head.conv = nn.Identity()
    head.classification_head.cls_logits.weight.data *= 10
    sizes = {"min_size": 8, "max_size": 8, "size_divisible": 4}
    return detection.RetinaNet(
        backbone, 3, anchor_generator=anchors, head=head, score_thresh=0.002, **sizes
    ).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RetinaNet", "SSD"])
def test_a_detector_of_torchvision_is_quantized_whole(name):
    detector = small_detector(name)
    steps = detector.transform
    fed = {"input_size": (3, 8, 8), "mean": steps.image_mean, "std": steps.image_std}
    result = deepinv.quantize(detector, **SHORT | fed)
    graph = onnx.load_from_string(result.model.file).graph
    assert [output.name for output in graph.output] == ["boxes", "scores", "labels"]
    assert not result.summary["warnings"] or "slower" in result.summary["warnings"][0]
    kept = []
    for found, expected in zip(result.model(IMAGES[:4]), detector(list(IMAGES[:4])), strict=True):
        is_near = torch.cdist(expected["boxes"], found["boxes"]) < 0.3
        kept += (is_near & (expected["labels"][:, None] == found["labels"])).any(1).tolist()
    assert len(kept) > 8 and np.mean(kept) > 0.85


def test_a_student_learns_the_body_of_a_file_and_says_so(tmp_path):
    onnx.save(file_with("labels"), tmp_path / "net.onnx")
    student = nn.Conv2d(3, 6, 3, padding=1)
    settings = {"steps": 1, "batch_size": 4, "jvp_kind": "none", "eval_holdout": 0}
    with no_exports():
        result = deepinv.distill(tmp_path / "net.onnx", student, **SHORT | settings)
    assert result.model(IMAGES).shape == (16, 6, 8, 8)
    assert "last float tensors of net.onnx, of shape [6, 8, 8]" in result.summary["warnings"][0]
