"""Which of four usual preprocessings each trained model accepts, and what a wrong one then costs.

    python benchmarks/preprocessing.py DATA [--quantize] [--folded] [--only NAME ...]

DATA holds the shared models and images. With ``--quantize``, a model is quantized under each
preprocessing that it accepts, and every file is scored on real images that are fed the right way.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import timm
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional as F

import deepinv
from deepinv.distributed.launch import join
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.images.idx import read_idx
from deepinv.imports import resolve
from deepinv.models import fashion
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.advice import advice_on
from deepinv.models.input_range.conventions import ZERO_TO_ONE, Convention, usual_conventions
from deepinv.models.input_range.memory import Memory
from deepinv.models.input_range.objections import objection_to
from deepinv.models.onnx.export import export_graph, fold_constants
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.outputs.channels import channel_error
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.models.weights.loading import load_weights
from deepinv.models.wrapping import wrap
from deepinv.modules.outputs import tensors_of
from deepinv.options import ModelOptions

NAMES = ("0 to 1", "-1 to 1", "ImageNet", "0 to 255")  # in the order of usual_conventions
Size = tuple[int, int, int]


def stacked(pictures: list[Image.Image]) -> Tensor:
    pixels = np.stack([np.array(picture) for picture in pictures])
    return torch.from_numpy(pixels).movedim(3, 1) / 255


def scenes(data: Path, size: Size) -> Tensor:
    paths = sorted((data / "coco-128/images").iterdir())[:48]
    pictures = [Image.open(path).convert("RGB").resize((size[2], size[1])) for path in paths]
    return stacked(pictures)


def lines_of_text(data: Path, size: Size) -> Tensor:
    """Names of ImageNet's classes over faded scenes."""
    names, pictures = timm.data.ImageNetInfo(), []
    for index, scene in enumerate(scenes(data, size)):
        picture = Image.fromarray((140 + 115 * scene).byte().movedim(0, 2).numpy())
        for middle in range(24, size[1], 48):
            text = names.index_to_description(7 * index + middle)
            ImageDraw.Draw(picture).text((6, middle), text, 0, ImageFont.load_default(28), "lm")
        pictures.append(picture)
    return stacked(pictures)


def clothes(data: Path, size: Size) -> Tensor:
    return read_idx(fashion.TEST_IMAGES, "t10k").images / 255


def darkened(images: Tensor) -> Tensor:
    """Clothes in three channels, with a mean of 0.08 and a spread of 0.04."""
    return 0.05 + 0.11 * images.expand(-1, 3, -1, -1)


def dark_clothes(data: Path, size: Size) -> Tensor:
    return darkened(clothes(data, size))


class Subject(NamedTuple):
    """A network or an ONNX file, with its ``right`` preprocessing and the images that it is for."""

    load: Callable[[Path], nn.Module | Path]
    size: Size
    right: str | Convention
    images: Callable[[Path, Size], Tensor] = scenes
    channel_order: str = "rgb"


def from_timm(name: str, data: Path) -> nn.Module:
    return timm.create_model(name, pretrained=True)


def from_transformers(kind: str, name: str, data: Path) -> nn.Module:
    return getattr(transformers, kind).from_pretrained(name)


def from_checkpoint(factory: str, weights: str, data: Path) -> nn.Module:
    network = resolve(f"{data}/{factory}")()
    load_weights(network, data / weights)
    return network


def file(name: str, data: Path) -> Path:
    return data / name


def trained_in_the_dark(data: Path) -> nn.Module:
    torch.manual_seed(0)
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    network = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        network.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
    network.extend([nn.Flatten(), nn.Linear(32 * 16, 10)])
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    for batch in torch.randint(len(labels), (500, 64)):
        optimizer.zero_grad()
        F.cross_entropy(network(darkened(images[batch] / 255)), labels[batch].long()).backward()
        optimizer.step()
        schedule.step()
    return network


def imagenet(load: Callable[[Path], nn.Module]) -> Subject:
    return Subject(load, (3, 224, 224), "ImageNet")


def cifar(name: str, weights: str) -> Subject:
    load = partial(from_checkpoint, f"cifar_resnet.py:{name}", weights)
    return Subject(load, (3, 32, 32), "ImageNet")


def paddle(name: str, size: Size) -> Subject:
    load = partial(file, f"paddleocr/{name}_infer.onnx")
    return Subject(load, size, "-1 to 1", lines_of_text, "bgr")


SUBJECTS = {
    "resnet18": imagenet(partial(from_timm, "resnet18.a1_in1k")),
    "resnet50": imagenet(partial(from_timm, "resnet50.a1_in1k")),
    "mobilenetv3": imagenet(partial(from_timm, "mobilenetv3_small_100.lamb_in1k")),
    "efficientnet": imagenet(partial(from_timm, "efficientnet_b0.ra_in1k")),
    "mobilenetv2": imagenet(partial(from_timm, "mobilenetv2_100.ra_in1k")),
    "microsoft-resnet": imagenet(
        partial(from_transformers, "AutoModelForImageClassification", "microsoft/resnet-50")
    ),
    "detr": imagenet(
        partial(from_transformers, "AutoModelForObjectDetection", "facebook/detr-resnet-50")
    ),
    "resnet20": cifar("resnet20", "resnet20-12fca82f.th"),
    "resnet32": cifar("resnet32", "resnet32-d509ac18.th"),
    "espnetv2": Subject(
        partial(from_checkpoint, "espnetv2/user.py:build", "espnetv2/espnetv2.pth"),
        size=(3, 256, 256),
        right="ImageNet",
    ),
    "fastestdet": Subject(
        partial(from_checkpoint, "fastestdet/user.py:build", "fastestdet/fastestdet.pth"),
        size=(3, 352, 352),
        right="0 to 1",
        channel_order="bgr",
    ),
    "landmarks": Subject(
        partial(file, "landmarks/landmarks.onnx"), (3, 160, 160), "-1 to 1", channel_order="bgr"
    ),
    "ocr-angle": paddle("ch_ppocr_mobile_v2.0_cls", (3, 48, 192)),
    "ocr-recogniser": paddle("ch_PP-OCRv4_rec", (3, 48, 320)),
    "ocr-detector": paddle("ch_PP-OCRv4_det", (3, 192, 256)),
    "fashion": Subject(
        lambda data: fashion.teacher(), (1, 28, 28), Convention(fashion.MEAN, fashion.STD), clothes
    ),
    "dark": Subject(trained_in_the_dark, (3, 28, 28), "0 to 1", dark_clothes),
}


class Trial:
    """One subject under each preprocessing. No library's metadata is used."""

    def __init__(self, subject: Subject, source: nn.Module | Path, context: Context) -> None:
        self.subject, self.source, self.context = subject, source, context
        self.network = OnnxNetwork(source) if isinstance(source, Path) else source.eval()
        self.is_bgr = subject.channel_order == "bgr"
        usual = usual_conventions(subject.size[0], is_bgr=self.is_bgr)
        self.wrong = dict(zip(NAMES, usual, strict=True))
        right = subject.right
        self.right = self.wrong.pop(right) if isinstance(right, str) else right

    def keywords(self, convention: Convention) -> dict[str, Any]:
        subject = self.subject
        fed = {"input_size": subject.size, "channel_order": subject.channel_order}
        return fed | convention._asdict()

    def model(self, convention: Convention) -> ImageModel:
        options = ModelOptions(**self.keywords(convention))
        return wrap("model", NetworkInfo(self.network), options, self.context)

    def outcome(self, convention: Convention) -> str:
        model = self.model(convention)
        objection = objection_to(model, Memory.of(model, self.context), self.context)
        if objection is None:
            return "accepted"
        return "stopped" if objection.is_decisive else "noted"

    def outcomes(self) -> dict[str, str]:
        conventions = {"right": self.right} | self.wrong
        return {name: self.outcome(convention) for name, convention in conventions.items()}

    def filled_in(self) -> str:
        memory = Memory.of_network(self.network, self.subject.size, ZERO_TO_ONE, self.context)
        advice = None if memory.inputs is None else advice_on(memory.inputs, is_bgr=self.is_bgr)
        if advice is None or advice.convention is None:
            return "asks"
        return "right" if advice.convention == self.right else "WRONG"

    def folded(self, path: Path) -> "Trial":
        """The same for its ONNX file, with BatchNorm folded into the convolutions."""
        if isinstance(self.source, Path):
            graph = onnx.load(self.source)
        else:
            graph = export_graph(self.network, torch.rand(2, *self.subject.size), ["output"])
        onnx.save(fold_constants(graph), path)
        return Trial(self.subject, path, self.context)

    def fidelity(self, convention: Convention, images: Tensor) -> float:
        """Of the file that is made under ``convention``, when it gets the right values."""
        original, given = self.model(self.right), self.model(convention)
        result: Any = deepinv.quantize(
            self.source,
            **self.keywords(convention),
            output=original.kind.name,
            effort=0.25,
            progress=False,
        )
        right_values = (images - original.mean) / original.std
        with torch.no_grad():
            answers = result.model.for_job()(right_values * given.std + given.mean)
            expected = original(images)
        agreement = original.kind.agreement(answers, expected)
        if agreement is None:
            return 100 * (1 - channel_error(tensors_of(answers), tensors_of(expected)))
        return float(original.kind.fidelity(agreement.sum(0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--quantize", action="store_true")
    parser.add_argument("--folded", action="store_true", help="also try each folded ONNX file")
    args = parser.parse_args()
    with join() as world, tempfile.TemporaryDirectory() as folder:
        context = Context(world, Precision("fp32", world.device), RngKey(0))
        for name in args.only:
            subject = SUBJECTS[name]
            trial = Trial(subject, subject.load(args.data), context)
            outcomes = trial.outcomes()
            print(f"{name}: {outcomes}, left out: {trial.filled_in()}", flush=True)
            if args.folded:
                print(f"  folded: {trial.folded(Path(folder, 'net.onnx')).outcomes()}", flush=True)
            missed = {key: x for key, x in trial.wrong.items() if outcomes[key] != "stopped"}
            if args.quantize and missed:
                images = subject.images(args.data, subject.size)
                for key, convention in ({"right": trial.right} | missed).items():
                    fidelity = trial.fidelity(convention, images)
                    print(f"  fidelity under {key}: {fidelity:.1f}", flush=True)


if __name__ == "__main__":
    main()
