"""Feature hints (Romero et al. 2015) for a student of any architecture, paired by shape."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel
from deepinv.modules.channels import upcast
from deepinv.modules.copies import frozen, recording_outputs

_HINTS, _MOST_EXTRA_TOKENS = 2, 8
_WIDEST = 4096  # channels. An adapter's cost grows with their cube
_PATCHES = (2, 4, 8, 14, 16, 32, 64)
_MEMORY, _DAMPING = 0.9, 0.01
FINER = 0.5  # the weight of a hint beside the next coarser one


def _is_patch_grid(rows: int, side: int) -> bool:
    """Whether patches give so many rows. A detector's (images, scores, boxes) does not pass."""
    is_even = side % rows == 0 and side // rows <= _PATCHES[-1]
    return is_even or any(abs(rows - side / patch) < 1 for patch in _PATCHES)


def as_map(output: Any, size: tuple[int, ...]) -> Tensor | None:
    """A layer's ``output`` as (images, channels, rows, columns), if it is a map of the image."""
    x = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if x.ndim == 3:  # tokens: any of class come first, and then the patches in rows
        rows = math.isqrt(x.shape[1] * size[0] // size[1])
        count = rows * (columns := round(rows * size[1] / size[0]))
        if min(rows, x.shape[2]) < 2 or not 0 <= x.shape[1] - count <= _MOST_EXTRA_TOKENS:
            return None
        if not _is_patch_grid(rows, size[0]):
            return None
        return x[:, -count:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
    for one in (x, x.permute(0, 3, 1, 2)) if x.ndim == 4 else ():
        pairs = list(zip(one.shape[2:], size, strict=True))
        stride = 2 ** max(0, round(math.log2(size[0] / max(one.shape[2], 1))))
        slack = 0.15 * (stride > 1)  # unpadded convolutions lose a margin
        if all(k > 1 and abs(k - full / stride) <= 1 + slack * k for k, full in pairs):
            return one
    return None


@torch.no_grad()
def last_maps(model: ImageModel, example: Tensor) -> dict[int, str]:
    """By its number of rows, the layer that gives the last feature map of each size."""
    seen: list[tuple[str, int | None]] = []
    tokens = set()  # attention's (images, heads, tokens, tokens) can look like a map

    def see(name: str, _: nn.Module, __: Any, output: Any) -> None:
        x = as_map(output, model.input_size[1:])
        fits = x is not None and len(x) == len(example) and x.shape[1] <= _WIDEST
        seen.append((name, x.shape[2] if x is not None and fits else None))
        if fits and isinstance(output, Tensor) and output.ndim == 3:
            tokens.add(output.shape[1])

    with ExitStack() as stack, frozen(model):
        for name, layer in list(model.network.named_modules())[1:]:
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(partial(see, name)))
        model(example)
    calls = Counter(name for name, _ in seen)
    return {rows: name for name, rows in seen if rows and rows not in tokens and calls[name] == 1}


def pair_layers(teacher: dict[int, str], student: dict[int, str]) -> list[tuple[str, str]]:
    """The coarsest maps of about equal size, or else the coarsest of each network."""
    pairs = [
        (teacher[rows], student[own])
        for rows in sorted(teacher)
        for own in student
        if max(rows, own) < 1.3 * min(rows, own)
    ]
    if not pairs and teacher and student:
        return [(teacher[min(teacher)], student[min(student)])]
    return pairs[:_HINTS]


class HintLoss:
    """How much of some of the teacher's feature maps the student's cannot linearly predict.

    The adapters are 1x1 convolutions, fitted by least squares on the latest batches. So they are
    at their best from the first step, need no training, and are no part of the student.
    """

    def __init__(
        self, teacher: ImageModel, student: ImageModel, example: Tensor, group: Group
    ) -> None:
        self.pairs = pair_layers(last_maps(teacher, example), last_maps(student, example))
        self._layers = [
            {pair[side]: model.network.get_submodule(pair[side]) for pair in self.pairs}
            for side, model in enumerate((teacher, student))
        ]
        self._size, self._group, self._like = teacher.input_size[1:], group, example
        self._sums: list[Tensor] = []

    def state_dict(self) -> State:
        return {"sums": self._sums}

    def load_state_dict(self, state: State) -> None:
        self._sums = [one.to(self._like) for one in state["sums"]]

    def _rows(self, *outputs: Any) -> list[Tensor]:
        """Each as (images, positions, channels), at the smaller of their sizes."""
        maps: list[Any] = [as_map(one, self._size) for one in outputs]
        size = min(x.shape[2:] for x in maps)
        maps = [x if x.shape[2:] == size else F.adaptive_avg_pool2d(x, size) for x in maps]
        return [upcast(x).permute(0, 2, 3, 1).flatten(1, 2) for x in maps]

    @torch.no_grad()
    def _adapters(self, rows: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        sums = [x.flatten(0, 1).T @ torch.cat((x, y), 2).flatten(0, 1) for x, y in rows]
        merged = torch.cat([one.flatten() for one in sums])
        all_reduce_sum(merged, self._group)
        parts = merged.nan_to_num(0, 0, 0).split([one.numel() for one in sums])
        self._sums = [
            part.view_as(one) + _MEMORY * (self._sums[index] if self._sums else 0)
            for index, (part, one) in enumerate(zip(parts, sums, strict=True))
        ]
        adapters = []
        for total in self._sums:
            gram = total[:, : len(total)].clone()
            gram.diagonal()[:-1] += _DAMPING * gram.diagonal()[:-1].mean() + 1e-12
            factor = torch.linalg.cholesky_ex(gram).L  # which does not wait for the device
            half = torch.linalg.solve_triangular(factor, total[:, len(total) :], upper=False)
            adapters.append(torch.linalg.solve_triangular(factor.T, half, upper=True))
        return adapters

    @contextmanager
    def record(self, errors: list[Tensor]) -> Iterator[None]:
        """Run both networks once in this block, to get each image's error in ``errors``."""
        with (
            recording_outputs(self._layers[0]) as taught,
            recording_outputs(self._layers[1]) as own,
        ):
            yield
        with torch.autocast(self._like.device.type, enabled=False):
            pairs = [self._rows(own[student], taught[teacher]) for teacher, student in self.pairs]
            rows = [(F.pad(x, (0, 1), value=1.0), y) for x, y in pairs]
            for (x, y), adapter in zip(rows, self._adapters(rows), strict=True):
                energy = y.square().sum((1, 2)) + 1e-12
                error = (x @ adapter - y).square().sum((1, 2)) / energy
                errors.append(error * FINER ** len(errors))
