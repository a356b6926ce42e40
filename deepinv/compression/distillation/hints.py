"""Feature hints (Romero et al. 2015) for a pruned student, or one of any architecture."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.pruning.layers import Weighted, watching
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.execution.precision import to_device
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, kept
from deepinv.modules.channels import upcast
from deepinv.modules.copies import frozen, recording_outputs

_HINTS, _MOST_EXTRA_TOKENS = 2, 8
_WIDEST = 4096  # channels. An adapter's cost grows with their cube
_PATCHES = (2, 4, 8, 14, 16, 32, 64)
_MEMORY, _DAMPING = 0.9, 0.01
_FINER = 0.5  # the weight of a hint beside the next coarser one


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


@torch.no_grad()
def _kept_channels(
    teacher: ImageModel, student: ImageModel, plan: Plan, names: list[str], example: Tensor
) -> dict[str, Tensor]:
    """For the maps of the named layers, the teacher's channels that ``plan`` left the student.

    They are those of the latest layer that writes so many. A map without such a layer is left out.
    """
    layers = dict(teacher.network.named_modules())
    latest: dict[int, list[int]] = {}
    found: dict[str, Tensor] = {}

    def see(name: str, _: Tensor, output: Tensor) -> None:
        if isinstance(layer := layers[name], Weighted):
            count = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
            latest[count] = kept(plan, name, "out", count)
        if name in names:
            width, left = (_map(one, teacher).shape[1] for one in (output, own[name]))
            channels = list(range(width)) if left == width else latest.get(width, [])
            if len(channels) == left:
                found[name] = torch.tensor(channels)

    with frozen(student), recording_outputs(_layers(student, names)) as own:
        student(example)
    with watching({k: v for k, v in layers.items() if k in names or isinstance(v, Weighted)}, see):
        teacher(example)
    return found


def _layers(model: ImageModel, names: Iterable[str]) -> dict[str, nn.Module]:
    return {name: model.network.get_submodule(name) for name in names}


def _map(output: Any, model: ImageModel) -> Tensor:
    x = as_map(output, model.input_size[1:])
    assert x is not None
    return x


class HintLoss:
    """The squared error of the student's last feature maps, relative to the teacher's energy.

    A new student's maps first pass adapters: 1x1 convolutions that are fitted by least squares on
    the latest batches. So they are at their best from the first step, and are no part of the
    student. One that was cut from the teacher by a ``plan`` is held to the ``channels`` that it
    kept: through an adapter, its maps could drift from what the layers after them expect.
    """

    def __init__(
        self,
        teacher: ImageModel,
        student: ImageModel,
        example: Tensor,
        group: Group,
        plan: Plan | None = None,
    ) -> None:
        maps, self.channels = last_maps(student, example), dict[str, Tensor]()
        self.pairs = pair_layers(maps if plan else last_maps(teacher, example), maps)
        if plan:
            names = list(dict(self.pairs))
            self.channels = _kept_channels(teacher, student, plan, names, example)
            self.pairs = [(name, name) for name in names if name in self.channels]
        self._teacher, self._student, self._group, self._like = teacher, student, group, example
        self._sums: list[Tensor] = []
        self._taught, self._own = dict[str, Any](), dict[str, Any]()

    def state_dict(self) -> State:
        return {"sums": self._sums}

    def load_state_dict(self, state: State) -> None:
        self._sums = [one.to(self._like) for one in state["sums"]]

    def _rows(self, maps: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Each as (images, positions, channels), at the smaller of their sizes."""
        size = min((x.shape[2], x.shape[3]) for x in maps)
        pooled = [x if x.shape[2:] == size else F.adaptive_avg_pool2d(x, size) for x in maps]
        return [upcast(x).permute(0, 2, 3, 1).flatten(1, 2) for x in pooled]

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

    def _comparable(
        self, maps: list[tuple[Tensor, Tensor]], slopes: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """The student's map, the teacher's, and any tangent of the first, brought to one shape."""
        if self.channels:
            for (name, _), (x, y), slope in zip_longest(self.pairs, maps, slopes):
                if x.shape != y.shape:
                    y = y.index_select(1, to_device(self.channels[name], y.device))
                yield upcast(x), upcast(y), slope if slope is None else upcast(slope)
            return
        rows = [(F.pad(x, (0, 1), value=1.0), y) for x, y in map(self._rows, maps)]
        for (x, y), adapter, pair, slope in zip_longest(rows, self._adapters(rows), maps, slopes):
            slope = slope if slope is None else self._rows((slope, pair[1]))[0] @ adapter[:-1]
            yield x @ adapter, y, slope

    @contextmanager
    def record(self) -> Iterator[None]:
        """Run both networks once in this block."""
        with (
            recording_outputs(_layers(self._teacher, (name for name, _ in self.pairs))) as taught,
            recording_outputs(_layers(self._student, (name for _, name in self.pairs))) as own,
        ):
            self._taught, self._own = taught, own
            yield

    def student_maps(self) -> list[Tensor]:
        return [_map(self._own[name], self._student) for _, name in self.pairs]

    def errors(self, slopes: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """After ``record``: each image's error, and how much the maps' ``slopes`` would add."""
        taught = [_map(self._taught[name], self._teacher) for name, _ in self.pairs]
        maps, sums = list(zip(self.student_maps(), taught, strict=True)), []
        self._taught, self._own = {}, {}
        with torch.autocast(self._like.device.type, enabled=False):
            for index, (x, y, slope) in enumerate(self._comparable(maps, slopes)):
                error, energy = (one.square().flatten(1).sum(1) for one in (x - y, y))
                added = (
                    torch.zeros_like(error) if slope is None else slope.square().flatten(1).sum(1)
                )
                sums.append(torch.stack((error, added)) * _FINER**index / (energy + 1e-12))
        error, added = torch.stack(sums).sum(0)
        return error, added
