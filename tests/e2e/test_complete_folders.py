"""One run folder for each task, with nothing switched off. Its files must bear out its figures."""

import re
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import deepinv
from deepinv.images.idx import read_idx
from deepinv.jobs.settings import task_names
from deepinv.models import fashion
from tests import faults, reference, tiny
from tests.commands import INVERT, ROOT, SMALL, metrics, saved_images, summary, train, write_idx
from tests.reference import close

FEW = ["task.images=6", "task.steps=2"]
JOBS = {
    "distill": [*SMALL, *faults.STUDENT, "eval.holdout=4"],
    "prune": [*SMALL, "task.images=10", "eval.holdout=4"],
    "quantize": [*FEW, "eval.holdout=4"],
    "compare": ["task.candidate=tests.candidates:tiny_teacher", "eval.holdout=4"],
    "invert": INVERT,
    "calibrate": FEW,
    "inspect": [],
    "ntk": ["task.images=40", "task.classes=[0,1]"],
    "pretrain": ["task.steps=3", "task.batch_size=9"],
}
COMPRESSIONS = ["distill", "prune", "quantize"]


@pytest.fixture(scope="module")
def real():
    pixels, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    return pixels[:40], labels[:40]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, real):
    data = tmp_path_factory.mktemp("data")
    for split in ("train", "t10k"):
        write_idx(data / f"{split}-images-idx3-ubyte.gz", real[0][:, 0])
        write_idx(data / f"{split}-labels-idx1-ubyte.gz", real[1])

    @cache
    def folder_of(task):
        words = [f"task={task}", *tiny.TEACHER, *JOBS[task], "precision=fp32"]
        if task != "calibrate":
            words.append(f"eval.data={data}")
        if task == "pretrain":
            words.append(f"task.data={data}")
        folder = tmp_path_factory.mktemp(task)
        train(folder, *words, export=True, report=True, holdout=True)
        return folder

    return folder_of


def normalised(pixels):
    return (pixels / 255 - 0.3) / 0.4


def teacher_logits(pixels):
    return tiny.teacher().eval()(normalised(pixels))


def onnx_logits(path, pixels):
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {session.get_inputs()[0].name: (pixels / 255).numpy()})
    return torch.from_numpy(logits)


def percent(are_equal):
    return 100 * float(are_equal.double().mean())


def expected_gaps(pixels):
    teacher = tiny.teacher().double().eval()
    _, gaps = reference.statistics(teacher, lambda model: model(normalised(pixels.double())))
    return {name: gap.item() for name, gap in gaps.items()}


def test_every_task_has_a_job():
    assert sorted(JOBS) == task_names()


@pytest.mark.parametrize("task", JOBS)
def test_the_manual_explains_every_file_and_figure(task, folder_of):
    folder, manual = folder_of(task), (ROOT / "docs/run-folder.md").read_text()
    names = {path.name + "/" * path.is_dir() for path in folder.iterdir()}
    explained = set(re.findall(r"`([^`]+)`", manual))
    assert {name for name in names if not name.startswith(".")} <= explained
    assert summary(folder).keys() <= explained


@pytest.mark.parametrize("task", JOBS)
def test_the_files_tell_of_one_job(task, folder_of):
    folder = folder_of(task)
    plan, figures = yaml.safe_load((folder / "config.yaml").read_text()), summary(folder)
    assert plan["task"]["name"] == figures["task"] == task
    assert metrics(folder)[-1]["step"] == figures["steps"]
    page = (folder / "report.html").read_text()
    assert f"name: {task}" in page and figures["processor"] in page


@pytest.mark.parametrize("task", COMPRESSIONS)
def test_the_scores_are_those_of_the_saved_file(task, folder_of, real):
    folder, (pixels, labels) = folder_of(task), real
    figures, original = summary(folder), "float" if task == "quantize" else "teacher"
    before = teacher_logits(pixels).argmax(1)
    after = onnx_logits(next(folder.glob("*.onnx")), pixels).argmax(1)
    close(figures[f"{original}_accuracy"], percent(before == labels), 1e-6)
    close(figures["accuracy"], percent(after == labels), 1e-6)
    close(figures["real_fidelity"], percent(after == before), 1e-6)
    low, high = figures["real_fidelity_interval"]
    assert low <= figures["real_fidelity"] <= high
    assert figures["verdict"] in (folder / "report.html").read_text().lower()


@pytest.mark.parametrize("task", ["distill", "prune"])
def test_the_three_files_of_a_student_are_one_network(task, folder_of, real):
    folder, (pixels, _) = folder_of(task), real
    if task == "prune":
        student = deepinv.load_pruned(tiny.teacher(), folder / "student.safetensors")
    else:
        student = faults.student()
        student.load_state_dict(load_file(folder / "student.safetensors"))
    expected = student.eval()(normalised(pixels))
    close(torch.export.load(folder / "student.pt2").module()(pixels / 255), expected, 1e-4)
    close(onnx_logits(folder / "student.onnx", pixels), expected, 1e-4)

    with FlopCounterMode(display=False) as counter:
        student(normalised(pixels[:1]))
    assert summary(folder)["macs"] == counter.get_total_flops() // 2
    assert summary(folder)["parameters"] == sum(x.numel() for x in student.parameters())


def test_the_quantized_file_has_its_stated_size(folder_of):
    folder = folder_of("quantize")
    assert summary(folder)["bytes"] == (folder / "model.onnx").stat().st_size


def test_an_inversions_figures_are_those_of_its_files(folder_of, real):
    folder = folder_of("invert")
    (pixels, labels), figures = saved_images(folder), summary(folder)
    close(figures["gaps"], expected_gaps(pixels), 1e-4)
    close(figures["controls"]["real"]["gaps"], expected_gaps(real[0]), 1e-4)
    close(figures["model_accuracy"], percent(teacher_logits(pixels).argmax(1) == labels), 1e-6)


def test_a_calibration_set_holds_the_same_images_in_each_form(folder_of):
    folder = folder_of("calibrate")
    paths = [folder / line for line in (folder / "calibration.txt").read_text().splitlines()]
    pixels = torch.tensor(np.stack([Image.open(path) for path in paths]))[:, None]
    close(torch.from_numpy(np.load(folder / "calibration.npy")), normalised(pixels), 1e-5)
    close(summary(folder)["gaps"], expected_gaps(pixels), 1e-4)


def test_an_inspection_measures_the_folder(folder_of, real):
    close(summary(folder_of("inspect"))["gaps"], expected_gaps(real[0]), 1e-4)


def test_a_kernel_is_that_of_the_folder(folder_of, real):
    saved = load_file(folder_of("ntk") / "ntk.safetensors")
    teacher = tiny.teacher().double().eval()
    images = normalised(real[0][saved["indices"][:3]].double())
    expected = reference.ntk(teacher, images, kind="trace", transform=lambda f, x: f(x)[:, :2])
    close(saved["kernel"][:3, :3].double(), expected, 1e-4)


def test_a_pretrained_model_has_its_stated_accuracy(folder_of, real):
    folder, (pixels, labels) = folder_of("pretrain"), real
    model = tiny.teacher().eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    expected = percent(model(normalised(pixels)).argmax(1) == labels)
    close(summary(folder)["accuracy"], expected, 1e-6)
