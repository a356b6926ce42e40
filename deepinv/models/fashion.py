"""The bundled Fashion-MNIST teacher, and a student with under a third of its parameters."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from deepinv.models.image_model import ImageModel
from deepinv.models.weights.loading import load_weights

_ASSETS = Path(__file__).resolve().parents[1] / "assets"
TEACHER_WEIGHTS = _ASSETS / "fashion-teacher.safetensors"
TEST_IMAGES = _ASSETS / "fashion-test"
MEAN, STD = [0.286], [0.353]
CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), act=nn.ReLU(True)))


def _teacher(dropout: float) -> OrderedDict[str, nn.Module]:
    return OrderedDict(
        stage1=_stage(1, 16),
        pool1=nn.MaxPool2d(2),
        stage2=_stage(16, 32),
        pool2=nn.MaxPool2d(2),
        stage3=_stage(32, 48),
        conv4=nn.Conv2d(48, 24, 3, padding=1, bias=False),
        flatten=nn.Flatten(),
        # After flattening, so the statistics also hold where in the image each feature occurs.
        norm4=nn.BatchNorm1d(24 * 7 * 7),
        act4=nn.ReLU(True),
        linear5=nn.Linear(24 * 7 * 7, 128, bias=False),
        norm5=nn.BatchNorm1d(128),
        act5=nn.ReLU(True),
        dropout=nn.Dropout(dropout),
        head=nn.Linear(128, len(CLASSES)),
    )


def _student(dropout: float) -> OrderedDict[str, nn.Module]:
    return OrderedDict(
        stage1=_stage(1, 16, stride=2),
        stage2=_stage(16, 32),
        stage3=_stage(32, 48, stride=2),
        stage4=_stage(48, 64, stride=2),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(dropout),
        head=nn.Linear(64 * 4 * 4, len(CLASSES)),
    )


NETWORKS = {"teacher": _teacher, "student": _student}


def build(name: str, dropout: float = 0.0) -> ImageModel:
    """One of ``NETWORKS``, with random weights."""
    network = nn.Sequential(NETWORKS[name](dropout))
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return ImageModel(network, (1, 28, 28), MEAN, STD, CLASSES)


def teacher() -> nn.Module:
    """The trained teacher's bare network, in evaluation mode."""
    network = build("teacher").network
    load_weights(network, TEACHER_WEIGHTS)
    return network.eval()
