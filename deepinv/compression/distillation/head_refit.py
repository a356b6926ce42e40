"""Solve a student's linear head by least squares, once its features are trained.

When feature hints outweigh the soft labels, the trained head reads those features poorly on real
images.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.least_squares import WIDEST, Regression
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.modules.copies import frozen
from deepinv.modules.watching import watching
from deepinv.options import StudentTraining

_ROWS_PER_WEIGHT = 40  # each image gives one row, and this many leave little noise in the fit
_MAX_SHARE_OF_STEPS = 0.1  # the fit's batches may number this share of the training's
_DAMPING = 1e-4  # with so many rows, a small ridge penalty is enough


@torch.no_grad()
def find_head(student: nn.Module, example: Tensor) -> nn.Linear | None:
    """The trainable linear layer whose result is the student's output, if there is one."""
    layers = {name: layer for name, layer in student.named_modules() if type(layer) is nn.Linear}
    called_names = []
    results = []

    def record(name: str, _: Tensor, result: Tensor) -> None:
        called_names.append(name)
        results.append(result.clone())  # an activation may change it in place

    with frozen(student), watching(layers, record):
        output = student(example)
    if not called_names or not isinstance(output, Tensor) or output.ndim != 2:
        return None
    name = called_names[-1]
    if called_names.count(name) > 1 or not torch.equal(results[-1], output):
        return None

    head = layers[name]
    tensors = [head.weight] if head.bias is None else [head.weight, head.bias]
    is_trainable = all(isinstance(x, nn.Parameter) and x.requires_grad for x in tensors)
    return head if is_trainable and head.in_features < WIDEST else None


def batches_for(head: nn.Linear, training: StudentTraining) -> int:
    """How many batches fit ``head`` well, or 0 if they would add much to the training."""
    count = math.ceil(_ROWS_PER_WEIGHT * head.in_features / training.batch_size)
    return count if count <= _MAX_SHARE_OF_STEPS * training.steps else 0


@torch.no_grad()
def shift_head(
    student: nn.Module, head: nn.Linear, batch: tuple[Tensor, Tensor], group: Group
) -> None:
    """Give the outputs the mean of the teacher's on a ``batch``. Every rank must call this.

    A step moves a bias by about the learning rate, so an offset of 50 would take most of them.
    """
    if head.bias is None:
        return
    images, targets = batch
    with frozen(student):
        errors = targets.double() - student(images).double()
    sums = F.pad(errors, (0, 1), value=1.0).sum(0)  # the last counts the images
    all_reduce_sum(sums, group)
    head.bias.add_(sums[:-1] / sums[-1])


@torch.no_grad()
def refit_head(
    student: nn.Module, head: nn.Linear, batches: Iterable[tuple[Tensor, Tensor]], group: Group
) -> None:
    """Fit ``head`` to the teacher's outputs. Every rank must call this.

    ``batches`` are pairs of this rank's images and those outputs.
    """
    has_bias = head.bias is not None
    matrix = torch.cat((head.weight, head.bias[:, None]), 1) if has_bias else head.weight
    fit = Regression(matrix[None], has_bias)  # its first axis is for a convolution's groups
    head_inputs = []

    def record(_: str, x: Tensor, __: Tensor) -> None:
        head_inputs.append(x)

    with frozen(student), watching({"head": head}, record):
        for images, targets in batches:
            errors = targets.double() - student(images).double()
            features = head_inputs.pop().double()
            if has_bias:
                features = F.pad(features, (0, 1), value=1.0)
            fit.add(features[None], errors[None])

    fit.finish(group, _DAMPING)
    solution = fit.solution()[0]
    head.weight.copy_(solution[:, : head.in_features])
    if has_bias:
        head.bias.copy_(solution[:, -1])
