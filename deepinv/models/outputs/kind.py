"""The kind of a model's main output: its target in synthesis, its loss and its fidelity.

To add one, subclass ``OutputKind`` in a new file of this package.
"""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.errors import UserError, setting
from deepinv.models import outputs
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.outputs.structure import main_tensor, rows
from deepinv.modules.outputs import Output, tensors_of


class Shown(NamedTuple):
    """What a report shows of one image's output: the indices of classes, or something to draw."""

    labels: list[int] | None = None
    symbols: list[int] | None = None  # of a string
    boxes: Tensor | None = None  # rows of corners, score and class
    mask: Tensor | None = None  # each pixel's class
    pixels: Tensor | None = None  # in [0, 1]
    values: list[float] | None = None  # that were measured
    confidence: float | None = None  # the probability of a classifier's one class


class OutputKind:
    """The base of all kinds. Methods take whole batches, and return one row for each image.

    ``channels`` describes each float tensor with such rows, by its position. If it is unclear what
    the output is, ``also`` is a second kind that reads the same tensor. A student is trained for
    both, and a result must pass as both.
    """

    name: str  # the value of model.output
    passing_fidelity: float  # the least with which a compressed model passes
    # What its fidelity is.
    measure = "100 less the error of the raw outputs, in percent of how they vary between images"
    fewest_images = 8  # real ones, that can tell whether a result passes
    harshness = 1.0  # how many times more may differ on synthetic images than on real ones
    # It answers with the highest of several logits. Its estimate then comes from their margins,
    # since a count on synthetic images would be too harsh and too noisy.
    has_choices = False
    precedence = 10  # among kinds that recognise one output, the highest is taken
    has_classes = False  # it holds logits, so that synthesis can aim at a class
    takes_logits = False  # a last softmax or sigmoid is undone
    is_classifier = False  # each image has one class, so that labels and top-1 accuracy apply
    is_spatial = False  # its shape may change with the size of the images
    tensor_names: tuple[str, ...] = ("logits",)  # under which a network may return it
    onnx_name = "output"  # of a bare tensor in an exported file
    also: "OutputKind | None" = None
    reason: str | None = None  # why it was chosen, if the output's form left a choice

    def __init__(self, channels: Mapping[int, Channels] | None = None) -> None:
        self.channels = channels or {}

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """Whether ``output="auto"`` should choose this kind for a network's own ``output``."""
        return False

    @classmethod
    def select(cls, output: Any) -> Output:
        """The main output: a tensor of the network's own ``output``, or a plain tree of them."""
        if (tensor := main_tensor(output, cls.tensor_names)) is None:
            raise UserError(
                f"its output, a {type(output).__name__}, has no tensor called {cls.tensor_names[0]}"
            )
        return tensor

    def adapt(self, output: Output, images: Tensor) -> None:
        """Learn the layout from what was selected for a few ``images``, or refuse it."""

    def counted(self, output: Output) -> list[Tensor]:
        tensors = tensors_of(output)
        return [tensors[index] for index in self.channels]

    def shaped(self, output: Output) -> Output:
        """What was selected, in the shape that the methods below take."""
        return output

    def scores(self, output: Output) -> Tensor:
        """A logit for each class; for a kind without classes, the output's values."""
        return rows(output)

    def target_loss(self, output: Output, labels: Tensor, margin: float) -> Tensor:
        """How far each image is from showing its class. Only for a kind with classes."""
        raise NotImplementedError

    def distillation_loss(self, student: Output, teacher: Output, temperature: float) -> Tensor:
        """By default the squared channel error."""
        triples = zip(
            self.channels.values(), self.counted(student), self.counted(teacher), strict=True
        )
        losses = [channels.loss(x, y) for channels, x, y in triples]
        return REGRESSION_WEIGHT * torch.stack(losses).mean(0)

    def agreement(self, output: Output, reference: Output) -> Tensor | None:
        """Counts that can be summed over images, and that ``fidelity`` reads.

        With none, the channel error is the only measure.
        """
        return None

    def fidelity(self, counts: Tensor) -> Tensor:
        """From 0 to 100, or NaN with nothing to compare. By default, agreements over chances."""
        return 100 * counts[..., 0] / counts[..., 1]

    def choices(self, output: Tensor) -> Tensor:
        """The logits as (images, steps, options). An answer is the best option of each step."""
        raise NotImplementedError

    def without_bias(self, output: Tensor) -> Tensor:
        """The logits of drawn images, without the liking for some classes that those all share."""
        return output - output.mean(0)

    def scaled(self, fidelity: float, factor: float) -> float:
        """The fidelity of a model whose error is ``factor`` times as large."""
        return max(0.0, 100 - factor * (100 - fidelity))

    def output_names(self, listed: Sequence[str]) -> Sequence[str]:
        """The names of what it finds, from those that the model's metadata lists."""
        return listed

    def shown(self, output: Output) -> Shown | None:
        """For one image, without the axis of the batch."""
        return None


def kinds_for(name: str) -> list[type[OutputKind]]:
    """The kind called ``name``, or for ``auto`` all in this package, in the order to ask them."""
    files = pkgutil.iter_modules(outputs.__path__, f"{outputs.__name__}.")
    kinds = {
        member.name: member
        for file in files
        for member in vars(importlib.import_module(file.name)).values()
        if OutputKind in getattr(member, "__mro__", ()) and hasattr(member, "name")
    }
    if name == "auto":
        return sorted(kinds.values(), key=lambda kind: -kind.precedence)
    if name not in kinds:
        raise UserError(f"{setting('output')}={name}: choose auto, {', '.join(sorted(kinds))}")
    return [kinds[name]]
