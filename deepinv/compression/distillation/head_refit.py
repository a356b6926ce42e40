"""Solve a student's classifier head by least squares, once its features are trained.

A head that learned from soft labels beside heavy hints reads those features poorly on real images.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.least_squares import WIDEST, Regression
from deepinv.compression.pruning.layers import watching
from deepinv.distributed.group import Group
from deepinv.modules.copies import frozen
from deepinv.options import StudentTraining

_ROWS_PER_WEIGHT, _MOST_OF_TRAINING = 40, 0.1
_DAMPING = 1e-4


@torch.no_grad()
def find_head(student: nn.Module, example: Tensor) -> nn.Linear | None:
    """The trainable linear layer whose result is the student's output, if there is one."""
    layers = {name: one for name, one in student.named_modules() if type(one) is nn.Linear}
    calls: list[tuple[str, Tensor]] = []
    with frozen(student), watching(layers, lambda name, _, y: calls.append((name, y.clone()))):
        output = student(example)
    if not calls or not isinstance(output, Tensor) or output.ndim != 2:
        return None
    *earlier, (name, last) = calls
    head = layers[name]
    own = [one for one in (head.weight, head.bias) if one is not None]
    is_free = all(isinstance(one, nn.Parameter) and one.requires_grad for one in own)
    is_output = name not in dict(earlier) and torch.equal(last, output)
    return head if is_free and is_output and head.in_features < WIDEST else None


def batches_for(head: nn.Linear, task: StudentTraining) -> int:
    """How many batches fit ``head`` well, or 0 if they would add much to the training."""
    count = -(-_ROWS_PER_WEIGHT * head.in_features // task.batch_size)
    return count if count <= _MOST_OF_TRAINING * task.steps else 0


@torch.no_grad()
def refit_head(
    student: nn.Module, head: nn.Linear, batches: Iterable[tuple[Tensor, Tensor]], group: Group
) -> None:
    """``batches`` are this rank's images and the teacher's logits. Every rank must call this."""
    has_bias = head.bias is not None
    matrix = torch.cat((head.weight, head.bias[:, None]), 1) if has_bias else head.weight
    fit = Regression(matrix[None], has_bias)
    inputs: list[Tensor] = []
    with frozen(student), watching({"head": head}, lambda _, x, __: inputs.append(x)):
        for images, logits in batches:
            errors = logits.double() - student(images).double()
            fit.add(F.pad(inputs.pop().double(), (0, int(has_bias)), value=1.0)[None], errors[None])
    fit.finish(group, _DAMPING)
    solution = fit.solution()[0]
    head.weight.copy_(solution[:, : head.in_features])
    if has_bias:
        head.bias.copy_(solution[:, -1])
