"""``task=ntk``, from folders to files."""

import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file

import deepinv
from deepinv.execution.precision import Precision
from deepinv.images.idx import read_idx
from tests import reference
from tests.commands import (
    INVERT,
    SMALL,
    built_model,
    cpu_context,
    saved_images,
    summary,
    train,
)
from tests.reference import close
from tests.resuming import cut_off
from tests.tiny import TEACHER, teacher

NTK = ["task=ntk", "task.images=5", "task.classes=[7,2]", "precision=fp64"]


def expected_kernel(pixels, kind):
    model = built_model(context=cpu_context("fp64")).eval().requires_grad_()
    return reference.ntk(model, pixels.double() / 255, None, kind, lambda f, x: f(x)[:, [7, 2]])


def check_kind(folder, data, kind):
    train(folder, *NTK, f"task.data={data}", f"task.kind={kind}")
    if not dist.is_initialized() or dist.get_rank() == 0:
        saved = load_file(folder / "ntk.safetensors")
        pixels = read_idx(data, "t10k")[0][saved["indices"]]
        close(saved["kernel"], expected_kernel(pixels, kind))
        close(saved["eigenvalues"], torch.linalg.eigvalsh(expected_kernel(pixels, "trace")).flip(0))
        assert summary(folder)["alignment"] is None


@pytest.mark.parametrize("kind", ["trace", "diagonal", "full"])
def test_each_kind_on_one_and_three_ranks(ranks, tmp_path, idx_folder, kind):
    check_kind(tmp_path / "one", idx_folder, kind)
    ranks.run(check_kind, tmp_path / "three", idx_folder, kind)


def test_inverted_images_and_a_distilled_student(tmp_path, idx_folder):
    train(tmp_path / "made", *INVERT)
    train(tmp_path / "small", *SMALL, f"eval.data={idx_folder}")
    student = f"student.weights={tmp_path}/small/student.safetensors"
    train(tmp_path / "run", *NTK, f"task.data={tmp_path}/made", student)
    with safe_open(tmp_path / "run/ntk.safetensors", "pt") as file:
        numbers = [
            int(name[:-4].rpartition("/")[2]) for name in json.loads(file.metadata()["files"])
        ]
        ours, theirs = file.get_tensor("kernel"), file.get_tensor("student_kernel")
    close(ours, expected_kernel(saved_images(tmp_path / "made")[0][numbers], "trace"))
    cosine = torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).item()
    close(summary(tmp_path / "run")["alignment"], cosine)


def test_a_model_is_aligned_with_itself(tmp_path):
    twin = ["student=fashion", "student.name=teacher", "student.pretrained=true"]
    train(tmp_path, *NTK, *twin)
    close([summary(tmp_path)[key] for key in ("alignment", "centred_alignment")], [1.0, 1.0])


def test_a_pruned_student(tmp_path, idx_folder):
    small = ["task.steps=1", "task.images=4", "synthesis.steps=2", "synthesis.batch_size=4"]
    train(tmp_path / "cut", "student=pruned", *small, *TEACHER, f"eval.data={idx_folder}")
    weights = f"student.weights={tmp_path}/cut/student.safetensors"
    train(tmp_path / "run", *NTK, *TEACHER, f"task.data={idx_folder}", "student=pruned", weights)
    saved = load_file(tmp_path / "run/ntk.safetensors")
    student = deepinv.load_pruned(teacher(), tmp_path / "cut/student.safetensors").double().eval()
    images = (read_idx(idx_folder, "t10k").images[saved["indices"]].double() / 255 - 0.3) / 0.4
    logits = saved["classes"]
    expected = reference.ntk(student, images, kind="trace", transform=lambda f, x: f(x)[:, logits])
    close(saved["student_kernel"].double(), expected, 1e-4)


@pytest.mark.parametrize(
    ("message", "overrides"),
    [
        ("task.kind", ["task.kind=all"]),
        ("task.data", ["task.data=nowhere"]),
        ("10", ["task.classes=[10]"]),
        ("student.weights", ["student=pruned"]),
    ],
)
def test_bad_settings(refused, message, overrides):
    refused(message, "task=ntk", *overrides)


def test_a_resume_on_a_device_that_divides_differently(tmp_path, idx_folder):
    """CUDA multiplies by the reciprocal, which changes the last bit of some pixels."""
    overrides = [*NTK, f"task.data={idx_folder}"]
    assert not cut_off(tmp_path / "run", overrides, 1)
    with mock.patch.object(Precision, "from_uint8", lambda self, x: self.place(x) * (1 / 255)):
        train(tmp_path / "run", *overrides)
    saved = load_file(tmp_path / "run" / "ntk.safetensors")
    pixels = read_idx(idx_folder, "t10k")[0][saved["indices"]]
    close(saved["kernel"], expected_kernel(pixels, "trace"))


def test_a_kernel_that_does_not_fit_in_memory_is_named(tmp_path, capsys, monkeypatch):
    zeros = torch.Tensor.new_zeros

    def failing(like, *shape, **options):
        return zeros(like, *((2**56,) if shape == ((5, 5),) else shape), **options)

    monkeypatch.setattr(torch.Tensor, "new_zeros", failing)
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path, *NTK)
    assert re.search(r"out of memory for the kernel.*task\.images", capsys.readouterr().err)
