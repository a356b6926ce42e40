"""How long the steps of a pruning will take, from a timed pass through the model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.compression.least_squares import fit_seconds, multiplication_seconds
from deepinv.compression.pruning.damage import DAMAGE_VIEWS, IMPORTANCE_VIEWS
from deepinv.compression.pruning.layers import TracedLayer, rows_to_sample
from deepinv.evaluation.cost import latencies

# A pull-back goes forward, back to the inputs, and on to each image's gradient of the weights.
_PASSES_PER_PULL_BACK = 4
# A forward pass in which patches are sampled takes as long as this many plain ones.
_PASSES_PER_SAMPLING = 1.5
# Ranking inverts a reader's Gram matrix and updates it, in this times width**3 multiplications.
_RANKING_MULTIPLICATIONS = 3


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
        """The time to sample the patches of the ``layers`` in one pass, and to fit each layer."""
        layers = list(layers)
        view_count = max(layer.views_needed(self.pixels) for layer in layers)
        seconds = _PASSES_PER_SAMPLING * view_count * self.seconds
        for layer in layers:
            rows = min(rows_to_sample(layer.width), int(view_count * layer.positions))
            seconds += fit_seconds(layer.width, len(layer.module.weight), rows, self.device)
        return seconds

    def survey_seconds(self, readers: Mapping[str, TracedLayer]) -> float:
        """The time to rank the channels that these layers read, and to measure the damage."""
        pulling_back = _PASSES_PER_PULL_BACK * (IMPORTANCE_VIEWS + DAMAGE_VIEWS) * self.seconds
        cubes = sum(layer.width**3 for layer in readers.values())
        ranking = _RANKING_MULTIPLICATIONS * cubes * multiplication_seconds(self.device)
        return self._fit_seconds(readers.values()) + pulling_back + ranking

    def refit_seconds(self, stretches: Sequence[Mapping[str, TracedLayer]]) -> float:
        """The time to refit the ``stretches``.

        Each counts as one pass, since it runs two models, on average half of the way.
        """
        return sum(self._fit_seconds(stretch.values()) for stretch in stretches)
