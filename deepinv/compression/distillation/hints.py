"""Feature hints (Romero et al. 2015) for a pruned student, or one of any architecture."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.compression.distillation.feature_maps import (
    kept_channels,
    known_map,
    last_maps,
    layers_named,
    pair_layers,
)
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.execution.precision import to_device
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan
from deepinv.modules.channels import upcast
from deepinv.modules.copies import recording_outputs

_DECAY = 0.9  # of an adapter's sums for each step, so that it follows the last ten steps
_DAMPING = 0.01  # of an adapter's weights, as a share of its inputs' mean energy
_FINER_WEIGHT = 0.5  # a hint's weight is this times that of the next coarser one


class _Hint(NamedTuple):
    """A feature map of the student, and the teacher's that it should match.

    In a step with a jvp, ``slope`` is the derivative of the student's map along the tangent.
    """

    student: Tensor
    teacher: Tensor
    slope: Tensor | None


def _as_rows(hint: _Hint) -> _Hint:
    """The hint with its maps as (images, positions, channels), pooled to the smaller size."""
    size = min((x.shape[2], x.shape[3]) for x in (hint.student, hint.teacher))

    def rows(x: Tensor) -> Tensor:
        if x.shape[2:] != size:
            x = F.adaptive_avg_pool2d(x, size)
        return upcast(x).permute(0, 2, 3, 1).flatten(1, 2)

    slope = None if hint.slope is None else rows(hint.slope)
    return _Hint(rows(hint.student), rows(hint.teacher), slope)


def _solve_adapter(sums: Tensor) -> Tensor:
    """The ridge solution W of ``X @ W = Y``, from ``X.T @ [X, Y]``. Its last row is the bias."""
    width = len(sums)
    gram = sums[:, :width].clone()
    cross = sums[:, width:]
    energies = gram.diagonal()[:-1]
    energies += _DAMPING * energies.mean() + 1e-12
    factor = torch.linalg.cholesky_ex(gram).L  # unlike cholesky, it does not wait for the device
    halfway = torch.linalg.solve_triangular(factor, cross, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def _squared_norms(x: Tensor) -> Tensor:
    """Each image's sum of squares."""
    return x.square().flatten(1).sum(1)


class HintLoss:
    """The squared error of the student's last feature maps, relative to the teacher's energy.

    ``pairs`` names the layers that are compared, the teacher's and the student's, coarsest first.

    A new student's maps first pass through adapters: 1x1 convolutions that are fitted by least
    squares on the latest batches, once in ``every`` steps. So the adapters are at their best from
    the first step, and are no part of the student.

    A student that was cut from the teacher by a ``plan`` is compared directly with the ``channels``
    that it kept. Through an adapter, its maps could drift from what the layers after them expect.
    """

    def __init__(
        self,
        teacher: ImageModel,
        student: ImageModel,
        example: Tensor,
        group: Group,
        plan: Plan | None = None,
        *,
        every: int = 1,
    ) -> None:
        self._teacher = teacher
        self._student = student
        self._group = group
        self._example = example
        self._every = every
        self._sums: list[Tensor] = []  # X.T @ [X, Y] of each adapter, the same on all ranks
        self._adapters: list[Tensor] = []  # solved from the sums, so no checkpoint needs them
        self._teacher_outputs: dict[str, Any] = {}
        self._student_outputs: dict[str, Any] = {}

        self.channels: dict[str, Tensor] = {}
        student_layers = last_maps(student, example)
        if plan:  # the two networks have the same layers
            candidates = pair_layers(student_layers, student_layers)
            names = list(dict.fromkeys(name for name, _ in candidates))
            self.channels = kept_channels(teacher, student, plan, names, example)
            self.pairs = [(name, name) for name in names if name in self.channels]
        else:
            self.pairs = pair_layers(last_maps(teacher, example), student_layers)

    def state_dict(self) -> State:
        return {"sums": self._sums}

    def load_state_dict(self, state: State) -> None:
        self._sums = [sums.to(self._example) for sums in state["sums"]]
        self._adapters = [_solve_adapter(sums) for sums in self._sums]

    @contextmanager
    def record(self) -> Iterator[None]:
        """Record the paired layers' outputs. The caller runs both networks in this block."""
        teacher_layers = layers_named(self._teacher, [name for name, _ in self.pairs])
        student_layers = layers_named(self._student, [name for _, name in self.pairs])
        with (
            recording_outputs(teacher_layers) as self._teacher_outputs,
            recording_outputs(student_layers) as self._student_outputs,
        ):
            yield

    def student_maps(self) -> list[Tensor]:
        return [known_map(self._student_outputs[name], self._student) for _, name in self.pairs]

    def errors(self, slopes: Sequence[Tensor] = (), step: int = 0) -> tuple[Tensor, Tensor]:
        """Each image's error in the recorded maps, and the squared size of their ``slopes``.

        Both are shaped (images,), and are relative to the teacher's energy. Call ``record`` first.
        """
        hints = self._take_recorded(slopes)
        errors = []
        slope_errors = []
        with torch.autocast(self._example.device.type, enabled=False):
            if self.channels:
                hints = self._with_kept_channels(hints)
            else:
                hints = self._through_adapters(hints, step)
            for index, hint in enumerate(hints):
                weight = _FINER_WEIGHT**index
                energy = _squared_norms(hint.teacher) + 1e-12
                errors.append(_squared_norms(hint.student - hint.teacher) * weight / energy)
                if hint.slope is None:
                    slope_errors.append(torch.zeros_like(energy))
                else:
                    slope_errors.append(_squared_norms(hint.slope) * weight / energy)
        return torch.stack(errors).sum(0), torch.stack(slope_errors).sum(0)

    def _take_recorded(self, slopes: Sequence[Tensor]) -> list[_Hint]:
        """The recorded maps, which this object then lets go of."""
        student_maps = self.student_maps()
        hints = []
        for index, (name, _) in enumerate(self.pairs):
            teacher_map = known_map(self._teacher_outputs[name], self._teacher)
            hints.append(_Hint(student_maps[index], teacher_map, slopes[index] if slopes else None))
        self._teacher_outputs = {}
        self._student_outputs = {}
        return hints

    def _with_kept_channels(self, hints: list[_Hint]) -> list[_Hint]:
        """Narrow the teacher's maps to the channels that the student has."""
        narrowed = []
        for (name, _), hint in zip(self.pairs, hints, strict=True):
            target = hint.teacher
            if target.shape != hint.student.shape:
                target = target.index_select(1, to_device(self.channels[name], target.device))
            slope = None if hint.slope is None else upcast(hint.slope)
            narrowed.append(_Hint(upcast(hint.student), upcast(target), slope))
        return narrowed

    def _through_adapters(self, hints: list[_Hint], step: int) -> list[_Hint]:
        """Pass the student's maps through the adapters, which at some steps are fitted first."""
        hints = [_as_rows(hint) for hint in hints]
        inputs = [F.pad(hint.student, (0, 1), value=1.0) for hint in hints]  # 1 for the bias
        if step % self._every == 0:
            self._add_to_sums(inputs, [hint.teacher for hint in hints])
            self._adapters = [_solve_adapter(sums) for sums in self._sums]
        adapted = []
        for hint, x, adapter in zip(hints, inputs, self._adapters, strict=True):
            slope = None if hint.slope is None else hint.slope @ adapter[:-1]
            adapted.append(_Hint(x @ adapter, hint.teacher, slope))
        return adapted

    @torch.no_grad()
    def _add_to_sums(self, inputs: list[Tensor], targets: list[Tensor]) -> None:
        """Add ``X.T @ [X, Y]`` of all ranks to each adapter's sums, in one exchange."""
        local_sums = [
            x.flatten(0, 1).T @ torch.cat((x, y), 2).flatten(0, 1)
            for x, y in zip(inputs, targets, strict=True)
        ]
        flat = torch.cat([sums.flatten() for sums in local_sums])
        all_reduce_sum(flat, self._group)
        # A step that overflows in fp16 must not spoil later ones.
        flat = flat.nan_to_num(nan=0, posinf=0, neginf=0)
        parts = flat.split([sums.numel() for sums in local_sums])
        batch_sums = [part.view_as(sums) for part, sums in zip(parts, local_sums, strict=True)]
        if self._sums:
            pairs = zip(batch_sums, self._sums, strict=True)
            self._sums = [new + _DECAY**self._every * old for new, old in pairs]
        else:
            self._sums = batch_sums
