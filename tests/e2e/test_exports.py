"""Whatever a job exports returns what the original returned, and no path or source line."""

import io
import sys
import zipfile
from functools import partial

import onnx
import pytest
import torch
from torch import nn

import deepinv
from deepinv.imports import resolve
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.outputs.structure import named_tensors, plain_tree
from deepinv.modules.outputs import tensors_of
from deepinv.torch_internals import pytree
from tests import kinds
from tests.commands import ROOT, no_exports
from tests.kinds import Ending
from tests.reference import close, relative_error, trained

COLOURS = torch.rand(64, 3, 2, 3, generator=torch.Generator().manual_seed(0))
IMAGES = COLOURS.repeat_interleave(4, 2).repeat_interleave(4, 3)
X = (IMAGES - 0.5) / 0.25
SHORT = {**kinds.FED, "images": IMAGES, "eval_holdout": 0, "progress": False}

USERS_FILE = """
from collections import namedtuple
import torch
from torch import nn

Heads = namedtuple("Heads", "kind nothing softmax")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.first = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 4, 1))
        self.second = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        maps = self.stem(x)  # a trade secret
        with torch.autocast("cpu", enabled=False):
            kind = self.first(maps).mean((2, 3), keepdim=True)  # a trade secret
        return Heads(kind.softmax(1), None, {"sigmoid": self.second(maps.mean((2, 3))).sigmoid()})
"""


@pytest.fixture
def two_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "private.py").write_text(USERS_FILE)
    network = trained(resolve(f"{tmp_path}/private.py:Net")()).float().eval()
    for head in (network.first, network.second):
        head[-1].weight.data /= 3  # so that the probabilities do not saturate
    return network


def recording(seen):
    def metric(model, folder):
        seen.append(model(IMAGES))
        return 1.0

    return metric


def check_answer(found, expected, error):
    assert type(found) is type(expected)
    assert list(named_tensors(found)) == list(named_tensors(expected))
    for x, y in zip(named_tensors(found).values(), named_tensors(expected).values(), strict=True):
        assert x.shape == y.shape and relative_error(x, y) < error


def check_files(result, folder, names):
    """They answer as ``result.model`` does, and no byte of theirs tells of the user's machine."""
    result.save(folder / "out")
    expected = plain_tree(result.model(IMAGES))
    for path in (folder / "out").iterdir():
        content = path.read_bytes()
        if path.suffix == ".onnx":
            assert [one.name for one in onnx.load(path).graph.output] == names
            close(tensors_of(OnnxModule(content)(IMAGES)), tensors_of(expected), 1e-4)
        elif path.suffix == ".pt2":
            found = torch.export.load(path).module()(IMAGES)
            assert pytree.tree_structure(found) == pytree.tree_structure(expected)
            close(tensors_of(found), tensors_of(expected), 1e-4)
            archive = zipfile.ZipFile(io.BytesIO(content))
            content += b"".join(map(archive.read, archive.namelist()))
        elif path.suffix != ".safetensors":
            continue
        for text in (folder, ROOT, sys.prefix, "private.py", "trade secret", "self.stem("):
            assert str(text).encode() not in content, (path.name, text)


@pytest.mark.parametrize("job", ["prune", "quantize"])
def test_every_head_is_kept(job, two_heads, class_folders, tmp_path):
    seen, expected = [], two_heads(X)
    more = {"ratio": 0.2, "steps": 4, "batch_size": 16} if job == "prune" else {"weight_bits": 4}
    judge = {"eval_data": class_folders, "eval_metric": recording(seen)}
    result = getattr(deepinv, job)(two_heads, **SHORT, **more, **judge)
    check_answer(seen[0], expected, 1e-5)
    for found in (seen[1], result.model(IMAGES)):
        check_answer(found, expected, 0.1)
    check_files(result, tmp_path, ["output_0", "output_2.sigmoid"])
    if job == "prune":
        assert type(result.model.network) is type(two_heads)
    else:
        bits = result.summary["layer_bits"]
        assert [bits[f"network.{k}.weight"] for k in ("first.0", "first.2", "second.2")] == [
            4,
            8,
            8,
        ]


def test_a_student_of_logits_takes_the_place_of_a_teacher_of_probabilities(class_folders, tmp_path):
    teacher = Ending(lambda a, b: a.softmax(1))
    student, seen = Ending(lambda a, b: {"logits": a}, seed=1), []
    judge = {"eval_data": class_folders, "eval_metric": recording(seen)}
    result = deepinv.distill(teacher, student, **SHORT, **judge, steps=2, batch_size=8)
    expected = result.model.network(X)["logits"].softmax(1)
    close([*seen, result.model(IMAGES)], [teacher(X), expected, expected], 1e-5)
    check_files(result, tmp_path, ["probabilities"])
    later = {"images": IMAGES, "eval_holdout": 0, "progress": False}
    check_answer(deepinv.quantize(result.model, **later).model(IMAGES), expected, 0.05)
    with no_exports():
        other = Ending(lambda a, b: [a.log_softmax(1)])
        again = deepinv.distill(other, result.model, **SHORT, steps=1, batch_size=8).model
    close(again(IMAGES), [again.network(X)["logits"].log_softmax(1)], 1e-5)


def test_outputs_of_any_name_and_type_are_exported():
    model = Ending(lambda a, b: {"logits": a, "images": b, "mean": b.sum(), "is_one": a > 99})
    result = deepinv.quantize(model, **SHORT)
    names = [one.name for one in onnx.load_from_string(result.model.file).graph.output]
    assert names == ["logits", "output_images", "mean", "is_one"]
    assert torch.equal(result.model(IMAGES)["is_one"], model(X)["is_one"])


def check_second_head():
    teacher = Ending(lambda a, b: (a, b.softmax(1)))
    student = Ending(lambda a, b: {"other": b, "logits": a}, seed=1)
    with no_exports():
        result = deepinv.distill(
            teacher, student, output="classification", **SHORT, steps=40, batch_size=12, lr=0.05
        )
    before, after = student(X)["other"].softmax(1), result.model(IMAGES)[1]
    assert relative_error(after, teacher(X)[1]) < relative_error(before, teacher(X)[1]) / 4


def test_a_students_second_head_is_trained_on_any_ranks(ranks):
    check_second_head()
    ranks.run(check_second_head)


@no_exports()
def test_a_students_auxiliary_head_is_not_taken_for_its_main_one():
    class Student(Ending):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x)[1]

    student = Student(lambda a, b: (a, b), seed=1)
    student.first = nn.Linear(8, 3)
    result = deepinv.distill(Ending(lambda a, b: b), student, **SHORT, steps=2, batch_size=8)
    assert torch.equal(result.model.network.first.weight, student.first.weight)
    assert not torch.equal(result.model.network.second.weight, student.second.weight)


FOR_DETECTORS = {"input_size": (3, 8, 12), "progress": False}
ONE_STEP = FOR_DETECTORS | {"images": IMAGES, "steps": 1, "batch_size": 4, "eval_holdout": 0}


def tiny_detector(name):
    detection = pytest.importorskip("torchvision").models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.BatchNorm2d(32))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    key = "rpn_anchor_generator" if "RCNN" in name else "anchor_generator"
    detector = getattr(detection, name)(backbone, 2, **{key: anchors})
    trained(backbone).float()
    return detector


def test_a_two_stage_detector_is_refused_unless_its_first_stage_is_asked_for():
    detector = tiny_detector("FasterRCNN")
    for job in (deepinv.quantize, deepinv.prune, partial(deepinv.distill, student=detector)):
        with pytest.raises(ValueError, match=r"FasterRCNN is a two-stage detector.*set output=raw"):
            job(detector, **FOR_DETECTORS)
    assert len(deepinv.invert(detector, 2, steps=1, **FOR_DETECTORS)[0]) == 2
    with no_exports():
        result = deepinv.prune(detector, output="raw", ratio=0.1, **ONE_STEP)
    assert len(result.model(IMAGES)) == 2 and not result.summary["warnings"]


@no_exports()
def test_a_one_stage_detector_keeps_its_layers_and_says_where_it_ends():
    detector = tiny_detector("RetinaNet")
    result = deepinv.distill(detector, detector, **ONE_STEP, jvp_kind="none")
    assert result.model.network.state_dict().keys() == detector.state_dict().keys()
    assert "returns what its head does" in result.summary["warnings"][0]
