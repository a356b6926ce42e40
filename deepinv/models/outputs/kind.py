"""The kind of a model's main output: its target in synthesis, its loss and its fidelity.

To add one, subclass ``OutputKind`` in a new file of this package.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError, setting
from deepinv.models import outputs
from deepinv.models.outputs.structure import main_tensor, rows
from deepinv.modules.outputs import Output


class OutputKind:
    """The base of all kinds. Methods take whole batches, and return one row for each image.

    ``energies`` has the mean square of each float tensor with such rows, by its position.
    """

    name: str  # the value of model.output
    passing_fidelity: float  # the least with which a compressed model passes
    crops = 128  # of held-back images, to estimate the fidelity
    precedence = 10  # among kinds that recognise one output, the highest is taken
    has_classes = False  # it holds logits, so that synthesis can aim at a class
    is_classifier = False  # each image has one class, so that labels and top-1 accuracy apply
    is_spatial = False  # its shape may change with the size of the images
    tensor_names: tuple[str, ...] = ("logits",)  # under which a network may return it
    onnx_name = "output"  # of a bare tensor in an exported file

    def __init__(self, energies: Mapping[int, float] | None = None) -> None:
        self.energies = energies or {}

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
        raise NotImplementedError

    def agreement(self, output: Output, reference: Output) -> Tensor:
        """Counts that can be summed over images, and that ``fidelity`` reads."""
        raise NotImplementedError

    def fidelity(self, counts: Tensor) -> Tensor:
        """From 0 to 100. By default, the counts are those of agreements and of chances."""
        return torch.where(counts[..., 1] > 0, 100 * counts[..., 0] / counts[..., 1], 100.0)


def kinds_for(name: str) -> list[type[OutputKind]]:
    """The kind called ``name``, or for ``auto`` all in this package, in the order to ask them."""
    files = pkgutil.iter_modules(outputs.__path__, f"{outputs.__name__}.")
    kinds = {
        one.name: one
        for file in files
        for one in vars(importlib.import_module(file.name)).values()
        if OutputKind in getattr(one, "__mro__", ()) and hasattr(one, "name")
    }
    if name == "auto":
        return sorted(kinds.values(), key=lambda kind: -kind.precedence)
    if name not in kinds:
        raise UserError(f"{setting('output')}={name}: choose auto, {', '.join(sorted(kinds))}")
    return [kinds[name]]
