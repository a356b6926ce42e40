"""What a drift monitor learns from its reference: averages and thresholds, and no sample."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinv.statistics.random_windows import RandomWindows

Features = dict[str, Tensor]  # by layer, a row for each sample

_EXCEEDING_DRAWS = 100  # simulated windows above the threshold
_MARGIN = 2 / 3  # of the rate asked for. The true rate varies with the reference, up to twofold.
_LEAST_SPREAD = 1e-3  # of a feature, as a share of the typical one at its layer


def length_of(features: Mapping[str, Tensor]) -> int:
    return len(next(iter(features.values()), ()))


def joined(parts: Iterable[Features]) -> Features:
    some = [part for part in parts if part]
    if names := {name for part in some for name in part.keys() ^ some[0].keys()}:
        raise ValueError(f"the layers {sorted(names)} run for only some batches. Leave them out")
    return {name: torch.cat([part[name] for part in some]) for name in (some[0] if some else ())}


def check_reference(count: int, window: int) -> None:
    fewest = max(4 * window, 20)
    if count < fewest:
        raise ValueError(
            f"the reference has {count} samples, and a threshold for windows of {window} needs at "
            f"least {fewest}. Give more, or lower the window"
        )


@dataclass(frozen=True)
class Baseline:
    """The mean and spread of each feature, and the scores that windows rarely pass by chance."""

    window: int
    false_alarms: float
    threshold: float
    layer_thresholds: dict[str, float]
    means: dict[str, Tensor]
    spreads: dict[str, Tensor]

    @classmethod
    def learn(cls, reference: Features, window: int, false_alarms: float) -> "Baseline":
        count = length_of(reference)
        check_reference(count, window)
        if broken := [name for name, x in reference.items() if not x.isfinite().all()]:
            raise ValueError(f"the reference is not finite at layer {broken[0]!r}")
        # Sorted, so that the draws do not depend on how the ranks shared the samples.
        order = torch.stack([x.double().sum(1) for x in reference.values()]).sum(0).argsort()
        windows = RandomWindows(count, window, math.ceil(_EXCEEDING_DRAWS / false_alarms))
        level = 1 - _MARGIN * false_alarms
        means, spreads, layer_thresholds, total = {}, {}, {}, torch.zeros(())
        for name, x in reference.items():
            var, mean = torch.var_mean(x.double(), 0, correction=0)
            floor = _LEAST_SPREAD**2 * var.mean() + 1e-10 * mean.square() + 1e-30
            means[name], spreads[name] = mean, (var + floor).sqrt()
            # Each sample in the units of the others, as a new sample would be.
            others = (var - (x - mean).square() / (count - 1)).clamp(min=0) * count / (count - 1)
            rows = ((x - mean) / (others + floor).sqrt() * count / (count - 1)).to(x.dtype)
            # A new window also differs from the reference by the reference's own error.
            scores = windows.scores(rows[order]) * (1 + window / count)
            layer_thresholds[name] = float(scores.quantile(level))
            total = total + scores
        threshold = float(total.quantile(level)) / len(reference)
        return cls(window, false_alarms, threshold, layer_thresholds, means, spreads)

    def scores(self, features: Mapping[str, Tensor]) -> tuple[dict[str, float], Tensor]:
        """Each layer's score for a window, and how unusual each of its samples is by itself."""
        lengths = {name: len(x) for name, x in features.items()}
        if lengths != dict.fromkeys(self.means, self.window):
            raise ValueError(
                f"a window needs {self.window} samples at each of the layers {list(self.means)}"
            )
        by_layer, by_sample = {}, torch.zeros(self.window, dtype=torch.float64)
        for name, mean in self.means.items():
            shifts = (features[name] - mean).div_(self.spreads[name])
            by_layer[name] = self.window * float(shifts.mean(0).square().mean())
            by_sample += shifts.square_().mean(1)
        return by_layer, by_sample / len(self.means)

    def moved_layers(self, scores: Mapping[str, float]) -> list[str]:
        """Those above their own thresholds, the furthest first, or else the nearest to it."""
        excess = {name: x / (self.layer_thresholds[name] or 1) for name, x in scores.items()}
        ranked = sorted(excess, key=excess.__getitem__, reverse=True)
        return [name for name in ranked if not excess[name] <= 1] or ranked[:1]
