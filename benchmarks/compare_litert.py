"""Our data-free .tflite files beside float and beside Google's, which gets real images.

    python benchmarks/compare_litert.py FOLDER DATA [--google PYTHON] [--models NAME ...] [--make]

It times and scores the files in FOLDER, in about two minutes. With --make it first runs the jobs
that are missing there, which takes an hour. DATA holds the unpacked shared data. PYTHON is that of
an environment with ai-edge-quantizer, which quantizes our float file on 32 of the photographs.
Classifiers are scored on the other 468. Run nothing beside it.
"""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from benchmarking import composed, job
from torch import Tensor

from deepinv.evaluation.cost import latencies
from deepinv.images.loading import read_eval_images
from deepinv.models.litert.conversion import OPSET
from deepinv.models.litert.model import LiteRtFormat
from deepinv.models.litert.runtime import LiteRtModule
from deepinv.models.onnx.graphs import ModelGraph
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.runtime import OnnxModule

CALIBRATION_IMAGES = 32
SCENES = 48
JOBS = {
    "generic": ["task.target=generic"],
    "litert": ["task.target=litert"],
    "integer_only": ["task.target=litert", "task.integer_only=true"],
}


class Subject(NamedTuple):
    overrides: list[str]  # with {data} for that folder
    is_classifier: bool = False


def timm_classifier(name: str) -> Subject:
    return Subject(["model=timm", f"model.name={name}"], is_classifier=True)


def bgr_file(path: str, mean: float, std: float, *overrides: str) -> Subject:
    fed = [f"model.mean=[{mean}]", f"model.std=[{std}]", "model.channel_order=bgr"]
    return Subject(["model=onnx", f"model.weights={{data}}/{path}", *fed, *overrides])


SUBJECTS = {
    "resnet18": timm_classifier("resnet18.a1_in1k"),
    "mobilenetv3": timm_classifier("mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": timm_classifier("efficientnet_b0.ra_in1k"),
    "fastestdet": bgr_file("fastestdet/FastestDet.onnx", 0, 1),
    "landmarks": bgr_file("landmarks/landmarks.onnx", 0.498, 0.498),
    "text_detector": bgr_file(
        "paddleocr/ch_PP-OCRv4_det_infer.onnx", 0.5, 0.5, "model.input_size=[3,192,256]"
    ),
    "espnetv2": Subject(
        [
            "model=custom",
            "model.factory={data}/espnetv2/user.py:build",
            "model.weights={data}/espnetv2/espnetv2.pth",
            "model.input_size=[3,256,256]",
            "model.mean=[0.485,0.456,0.406]",
            "model.std=[0.229,0.224,0.225]",
        ]
    ),
}


def prepare(folder: Path, overrides: list[str], images_folder: Path, count: int | None) -> None:
    """Write the float file, and the real images as the files take them, with their labels."""
    with composed(*overrides) as (_, networks, context):
        model = networks["model"]
        data = read_eval_images(images_folder, model, context)
        assert data is not None
        images = data.read(range(count or len(data.labels))) / 255
        is_file = isinstance(model.network, OnnxNetwork)
        source = ModelGraph(model, images[:2], None if is_file else OPSET, fixed_size=True)
        float_file = LiteRtFormat(source, images[:2], integer_only=False).float_file()
    torch.save((source.feed(images), data.labels[: len(images)]), folder / "real.pt")
    (folder / "float.tflite").write_bytes(float_file)


def by_google(folder: Path, python: Path, images: Tensor) -> None:
    script = Path(__file__).with_name("google_quantizer.py")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "images.npy")
        np.save(path, images.permute(0, 2, 3, 1).contiguous().numpy())
        files = [folder / "float.tflite", path, folder / "google.tflite"]
        subprocess.run([python, script, *files], check=True, capture_output=True)


def outputs_of(path: Path, images: Tensor) -> Tensor:
    if path.suffix == ".onnx":
        runtime = OnnxModule(path.read_bytes())
        return torch.cat([runtime(batch) for batch in images.split(4)])
    return LiteRtModule(path, threads=1)(images.permute(0, 2, 3, 1))


def milliseconds(paths: list[Path], images: Tensor) -> dict[Path, float]:
    """The time of each file's operators, without the copying of its inputs and outputs."""

    def invoke(runtime: LiteRtModule, _: Tensor) -> list[Tensor]:
        runtime.interpreter.invoke()
        return []

    runtimes = [LiteRtModule(path, threads=1) for path in paths]
    for runtime in runtimes:
        runtime(images[:1].permute(0, 2, 3, 1))
    times = latencies([partial(invoke, runtime) for runtime in runtimes], images[:1], turns=200)
    return dict(zip(paths, times, strict=True))


def print_rows(name: str, folder: Path, images: Tensor, labels: Tensor | None) -> None:
    paths = {"float": folder / "float.tflite", "google": folder / "google.tflite"}
    paths |= {path.parent.name: path for path in sorted(folder.glob("*/model.*"))}
    paths = {label: path for label, path in paths.items() if path.exists()}
    times = milliseconds([path for path in paths.values() if path.suffix == ".tflite"], images)
    in_float = paths["float"]
    expected = outputs_of(in_float, images)
    for label, path in paths.items():
        outputs = expected if path == in_float else outputs_of(path, images)
        error = (outputs - expected).norm() / (expected - expected.mean(0)).norm()
        top_1 = "" if labels is None else f"{(outputs.argmax(1) == labels).float().mean():.1%}"
        speed = f"{times[path]:.2f} | {times[path] / times[in_float]:.2f}" if path in times else "|"
        summary = path.with_name("summary.json")
        fidelity = f"{json.loads(summary.read_bytes())['fidelity']:.1f}" if summary.exists() else ""
        size = path.stat().st_size / in_float.stat().st_size
        row = [name, label, top_1, f"{error:.3f}", fidelity, f"{size:.0%}", speed]
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--google", type=Path)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--make", action="store_true")
    options = parser.parse_args()
    print("| model | file | top-1 | error | estimated fidelity | size | ms | against float |")
    print("| --- " * 8 + "|")
    for name in options.models:
        subject, folder = SUBJECTS[name], options.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        overrides = ["task=quantize", *(x.format(data=options.data) for x in subject.overrides)]
        for label, settings in JOBS.items():
            is_wanted = options.make and (subject.is_classifier or label != "integer_only")
            if is_wanted and not (folder / label).exists():
                job(folder / label, *overrides, *settings)
        if not (folder / "float.tflite").exists():
            if subject.is_classifier:
                prepare(folder, overrides, options.data / "imagenet-500", None)
            else:
                prepare(folder, overrides, options.data / "coco-128/images", SCENES)
        images, labels = torch.load(folder / "real.pt")
        if not subject.is_classifier:
            print_rows(name, folder, images, None)
            continue
        is_scored = torch.ones(len(images), dtype=torch.bool)
        is_scored[torch.linspace(0, len(images) - 1, CALIBRATION_IMAGES).long()] = False
        if options.google and not (folder / "google.tflite").exists():
            by_google(folder, options.google, images[~is_scored])
        print_rows(name, folder, images[is_scored], labels[is_scored])


if __name__ == "__main__":
    main()
