"""One tensor of a network's output, with the activation in which it ends, and its losses."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.structure import rows
from deepinv.modules.channels import upcast

# Brings a relative squared error to the size of a classifier's loss, so one set of weights serves.
REGRESSION_WEIGHT = 30.0
_KEEPS_VALUES = re.compile(
    "(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Permute|Transpose|Clone|ToCopy|Cat|Stack|Select|Slice"
    "|Split|Clamp"
)


def _sums_to_one(chances: Tensor, axis: int) -> bool:
    is_whole = (chances.sum(axis) - 1).abs() < 1e-4
    return bool(chances.shape[axis] > 1 and (chances >= 0).all() and is_whole.all())


def class_axis(x: Tensor) -> int:
    """The last axis if a softmax was taken along it, and otherwise 1."""
    return -1 if x.ndim > 2 and (_sums_to_one(x, -1) or _sums_to_one(x.exp(), -1)) else 1


def last_activation(x: Tensor) -> str | None:
    """``sigmoid``, ``softmax`` or ``log_softmax``. Only its graph can show a sigmoid."""
    node: Any = x.grad_fn
    while node is not None and _KEEPS_VALUES.match(node.name()):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid") and 0 <= x.min() <= x.max() <= 1:
        return "sigmoid"
    for name, chances in (("softmax", x), ("log_softmax", x.exp())) if x.ndim > 1 else ():
        if _sums_to_one(chances, class_axis(x)):
            return name
    return None


def two_sided(logits: Tensor) -> Tensor:
    """A single logit as those of "no" and "yes"."""
    return torch.cat((torch.zeros_like(logits), logits), 1) if logits.shape[1] == 1 else logits


def centred(logits: Tensor, axis: int) -> Tensor:
    """``logits`` less their mean along ``axis``, in which a class masked with -inf has no part."""
    return logits - logits.masked_fill(logits.isneginf(), torch.nan).nanmean(axis, keepdim=True)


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
    """``shape`` is for two images. A float tensor with a row for each image has ``channels``.

    A softmax in which it ends is along ``axis``.
    """

    name: str
    shape: tuple[int, ...] = ()
    ends_in: str | None = None
    axis: int = 1
    channels: Channels | None = field(default=None, compare=False)

    def fits(self, other: "Head") -> bool:
        """Whether their shapes differ only by axes of size 1 that one of them lacks."""
        if len(self.shape) == len(other.shape):
            return self.shape == other.shape
        return [n for n in self.shape if n != 1] == [n for n in other.shape if n != 1]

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
        return getattr(x, self.ends_in)(self.axis) if self.ends_in else x

    def loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Of logits. With no activation to tell what they mean, their values must match."""
        if self.ends_in:
            compare = binary_divergence if self.ends_in == "sigmoid" else divergence
            if self.axis != 1:
                student, teacher = student.movedim(-1, 1), teacher.movedim(-1, 1)
            return compare(student, teacher, temperature)
        assert self.channels is not None
        return REGRESSION_WEIGHT * self.channels.loss(student, teacher)
