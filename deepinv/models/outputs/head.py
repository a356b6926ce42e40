"""One tensor of a network's output, with the activation in which it ends, and its losses."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.models.outputs.structure import rows
from deepinv.modules.channels import upcast

# Brings a relative squared error to the size of a classifier's loss, so one set of weights serves.
REGRESSION_WEIGHT = 30.0
_KEEPS_VALUES = re.compile(
    "(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Permute|Transpose|Clone|ToCopy|Cat|Stack|Select|Slice"
    "|Split|Clamp"
)


def last_activation(x: Tensor) -> str | None:
    """``sigmoid``, ``softmax`` or ``log_softmax``. Only its graph can show a sigmoid."""
    node: Any = x.grad_fn
    while node is not None and _KEEPS_VALUES.match(node.name()):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid") and 0 <= x.min() <= x.max() <= 1:
        return "sigmoid"
    for name, chances in (("softmax", x), ("log_softmax", x.exp())) if x.ndim > 1 else ():
        if x.shape[1] > 1 and (chances >= 0).all() and ((chances.sum(1) - 1).abs() < 1e-4).all():
            return name
    return None


def two_sided(logits: Tensor) -> Tensor:
    """A single logit as those of "no" and "yes"."""
    return torch.cat((torch.zeros_like(logits), logits), 1) if logits.shape[1] == 1 else logits


def divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The KL divergence of soft labels (Hinton et al. 2015), averaged over any positions."""
    logs = [(upcast(two_sided(x)) / temperature).log_softmax(1) for x in (student, teacher)]
    each = F.kl_div(logs[0], logs[1], log_target=True, reduction="none").sum(1)
    return rows(each * temperature**2).mean(1)


def binary_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The same for independent labels, each a decision of its own, summed."""
    labels = student.shape[1:2].numel()
    return labels * divergence(student[:, None], teacher[:, None], temperature)


@dataclass(frozen=True)
class Head:
    """``shape`` is for two images. A float tensor with a row for each image has an ``energy``.

    That is its mean square on noise.
    """

    name: str
    shape: tuple[int, ...] = ()
    ends_in: str | None = None
    energy: float | None = None

    def fits(self, other: "Head") -> bool:
        """Whether their shapes differ only by axes of size 1 that one of them lacks."""
        own, others = ([size for size in one.shape if size != 1] for one in (self, other))
        return self.shape == other.shape or (own == others and len(self.shape) != len(other.shape))

    def reshaped(self, x: Tensor) -> Tensor:
        """With this head's axes, such as the batch that ``squeeze()`` takes from one image."""
        return x.reshape(-1, *self.shape[1:]) if x.ndim != len(self.shape) > 0 else x

    def to_logits(self, x: Tensor) -> Tensor:
        if self.ends_in == "softmax":
            return upcast(x).clamp(min=1e-30).log()
        if self.ends_in == "sigmoid":
            chance = upcast(x).clamp(1e-30, 1 - 1e-7)
            return chance.log() - (1 - chance).log()
        return x

    def from_logits(self, x: Tensor) -> Tensor:
        if self.ends_in == "sigmoid":
            return x.sigmoid()
        return getattr(x, self.ends_in)(1) if self.ends_in else x

    def loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Of logits. With no activation to tell what they mean, their values must match."""
        if self.ends_in:
            compare = binary_divergence if self.ends_in == "sigmoid" else divergence
            return compare(student, teacher, temperature)
        x, y = rows(student), rows(teacher)
        size = y.square().mean(1) + (self.energy or 1.0)
        return REGRESSION_WEIGHT * (x - y).square().mean(1) / size
