"""How long the steps of a pruning will take, from a timed pass through the model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.compression.least_squares import fit_seconds, multiplication_seconds, rows_needed
from deepinv.compression.pruning.damage import DAMAGE_VIEWS, IMPORTANCE_VIEWS
from deepinv.compression.pruning.layers import TracedLayer
from deepinv.evaluation.cost import latencies

# The first two are in forward passes.
_PULL_BACK = 4  # forward, back to the inputs, and on to each image's gradient of the weights
_WATCHED_PASS = 1.5  # in which patches are sampled
_RANKING = 3  # multiplications for the cube of a reader's width: an inverse, and its updates


class Pace(NamedTuple):
    """The ``seconds`` of a forward pass on ``device``, for one image of so many ``pixels``."""

    seconds: float
    pixels: int
    device: torch.device

    @classmethod
    def of(cls, model: Any, images: Tensor) -> "Pace":
        (milliseconds,) = latencies([model], images, turns=2)
        return cls(milliseconds / 1000 / len(images), math.prod(images.shape[2:]), images.device)

    def _fit_seconds(self, layers: Iterable[TracedLayer]) -> float:
        """Of one pass that samples their patches, and of their regressions."""
        layers = list(layers)
        views = max(layer.views_needed(self.pixels) for layer in layers)
        seconds = _WATCHED_PASS * views * self.seconds
        for layer in layers:
            rows = min(2 * rows_needed(layer.width), int(views * layer.positions))
            seconds += fit_seconds(layer.width, len(layer.module.weight), rows, self.device)
        return seconds

    def survey_seconds(self, readers: Mapping[str, TracedLayer]) -> float:
        pulling_back = _PULL_BACK * (IMPORTANCE_VIEWS + DAMAGE_VIEWS) * self.seconds
        cubes = sum(layer.width**3 for layer in readers.values())
        ranking = _RANKING * cubes * multiplication_seconds(self.device)
        return self._fit_seconds(readers.values()) + pulling_back + ranking

    def refit_seconds(self, stretches: Sequence[Mapping[str, TracedLayer]]) -> float:
        """Each stretch runs two models, on average half of the way."""
        return sum(self._fit_seconds(stretch.values()) for stretch in stretches)
