"""The bundled Fashion-MNIST teacher, and two students with under a third of its parameters."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from deepinv.models.image_model import ImageModel
from deepinv.models.weights.checkpoints import read_checkpoint
from deepinv.models.weights.loading import load_weights

_ASSETS = Path(__file__).resolve().parents[1] / "assets"
TEACHER_WEIGHTS = _ASSETS / "fashion-teacher.safetensors"
TEST_IMAGES = _ASSETS / "fashion-test"
DEFAULT_STUDENT = "slim"
MEAN, STD = [0.286], [0.353]
CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), act=nn.ReLU(True)))


def _dense(inputs: int, outputs: int) -> nn.Module:
    linear = nn.Linear(inputs, outputs, bias=False)
    norm = nn.BatchNorm1d(outputs)
    return nn.Sequential(OrderedDict(linear=linear, norm=norm, act=nn.ReLU(True)))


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


def _slim(dropout: float) -> OrderedDict[str, nn.Module]:
    """Up to ``conv4`` it is a narrower teacher, so it can follow the hints closely.

    Its head has few enough inputs for the least-squares refit.
    """
    return OrderedDict(
        stage1=_stage(1, 16),
        pool1=nn.MaxPool2d(2),
        stage2=_stage(16, 32),
        pool2=nn.MaxPool2d(2),
        stage3=_stage(32, 32),
        conv4=nn.Conv2d(32, 24, 3, padding=1, bias=False),
        stage5=_stage(24, 48, stride=2),
        flatten=nn.Flatten(),
        dense6=_dense(48 * 4 * 4, 32),
        dense7=_dense(32, 64),
        dropout=nn.Dropout(dropout),
        head=nn.Linear(64, len(CLASSES)),
    )


def _student(dropout: float) -> OrderedDict[str, nn.Module]:
    """Four plain convolutions, which share little with the teacher."""
    return OrderedDict(
        stage1=_stage(1, 16, stride=2),
        stage2=_stage(16, 32),
        stage3=_stage(32, 48, stride=2),
        stage4=_stage(48, 64, stride=2),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(dropout),
        head=nn.Linear(64 * 4 * 4, len(CLASSES)),
    )


NETWORKS = {"teacher": _teacher, "slim": _slim, "student": _student}


def student_name(weights: Path | None, *, trust: bool) -> str:
    """The name of the bundled student that ``weights`` are for, or else of the default one."""
    if weights is not None:
        for state in read_checkpoint(weights, trust=trust).values():
            if any(key.endswith("stage4.conv.weight") for key in state):
                return "student"
    return DEFAULT_STUDENT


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
