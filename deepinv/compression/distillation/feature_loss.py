"""Feature distillation, for a student that was cut from its teacher."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.layers import watching
from deepinv.execution.precision import to_device
from deepinv.modules.channels import upcast


class FeatureLoss:
    """The mean over layers of the squared error of their inputs, relative to the teacher's energy.

    ``channels`` has, by layer name, the teacher's input channels that the student has kept.
    """

    def __init__(
        self,
        teacher: nn.Module,
        student: nn.Module,
        channels: Mapping[str, Sequence[int]],
    ) -> None:
        self._layers = [{k: one.get_submodule(k) for k in channels} for one in (teacher, student)]
        self._channels = {name: torch.tensor(indices) for name, indices in channels.items()}

    @contextmanager
    def record(self, errors: list[Tensor]) -> Iterator[None]:
        """Run both networks once in this block, to get each image's error in ``errors``."""
        teacher: dict[str, Tensor] = {}
        student: dict[str, Tensor] = {}
        with (
            watching(self._layers[0], lambda name, x, _: teacher.update({name: x})),
            watching(self._layers[1], lambda name, x, _: student.update({name: x})),
        ):
            yield
        for name, channels in self._channels.items():
            x, target = upcast(student[name]), upcast(teacher[name])
            if x.shape != target.shape:
                axis = -1 if isinstance(self._layers[0][name], nn.Linear) else 1
                target = target.index_select(axis, to_device(channels, x.device))
            axes = list(range(1, x.ndim))
            error = (x - target).square().sum(axes) / (target.square().sum(axes) + 1e-12)
            errors.append(error / len(self._channels))
