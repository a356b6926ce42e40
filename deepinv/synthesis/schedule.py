"""Coarse to fine: the size at which the model sees the images at each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

Size = tuple[int, int]


class StepInfo(NamedTuple):
    """One step of one group. ``stage`` holds the steps that share its size."""

    step: int
    steps: int
    stage: range
    size: Size

    @property
    def progress(self) -> float:
        """Above 0 at the first step, and 1 at the last."""
        return (self.step + 1) / self.steps


@dataclass(frozen=True)
class Schedule:
    """The image size at each step of a group.

    ``stages`` are pairs of a scale and a share of the steps.

    No side shrinks below ``min_size``, so small images are made at full size throughout.
    """

    size: Size
    stages: Sequence[tuple[float, float]] = ((1.0, 1.0),)
    min_size: int = 1

    def sizes(self) -> list[Size]:
        min_scale = min(1.0, self.min_size / min(self.size))
        scales = (max(scale, min_scale) for scale, _ in self.stages)
        return [(round(self.size[0] * scale), round(self.size[1] * scale)) for scale in scales]

    def step_infos(self, steps: int) -> Iterator[StepInfo]:
        """However few the steps, the last belongs to the last stage."""
        *boundaries, total = accumulate(share for _, share in self.stages)
        ends = [min(round(steps * boundary / total), steps - 1) for boundary in boundaries]
        for start, end, size in zip([0, *ends], [*ends, steps], self.sizes(), strict=True):
            for step in range(start, end):
                yield StepInfo(step, steps, range(start, end), size)
