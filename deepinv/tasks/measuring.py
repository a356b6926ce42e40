"""Measure a set of images as it streams by: its gap per layer, and what models make of it."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from torch import Tensor

from deepinv.data.judging import Judge
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context
from deepinv.runtime.state import Own, State
from deepinv.statistics.moments import Moments
from deepinv.statistics.tally import Tally


class Assessment:
    """Models must be in evaluation mode. Every rank makes the same calls, with its own shard."""

    def __init__(
        self,
        model: Classifier,
        verifier: Classifier | None,
        targets: Mapping[str, Moments],
        context: Context,
        *,
        most: int,
        divergence: str = "kl",
    ) -> None:
        self.tally = Tally(model.network, context.group, targets, divergence=divergence)
        self._own = Judge(model, model.input_size)
        self._second = None if verifier is None else Judge(verifier, verifier.input_size)
        self._group, self._most = context.group, most

    def add(self, images: Tensor, labels: Tensor) -> None:
        labels = labels.to(images.device)
        parts = list(zip(images.split(self._most), labels.split(self._most), strict=True))
        with self.tally.record():
            for part in parts:
                self._own.add(*part)
        if self._second is not None:
            for part in parts:
                self._second.add(*part)

    def state_dict(self) -> State:
        judges = [Own(one.own_state()) for one in (self._own, self._second) if one is not None]
        return {"tally": self.tally.state_dict(), "judges": judges}

    def load_state_dict(self, state: State) -> None:
        self.tally.load_state_dict(state["tally"])
        for judge, ranks in zip(
            filter(None, (self._own, self._second)), state["judges"], strict=True
        ):
            judge.take_over(ranks[self._group.rank :: self._group.size])

    def figures(self) -> dict[str, Any]:
        """Diversity is in the verifier's features, or without one in the model's own."""
        own = self._own.verdict(self._group)
        second = None if self._second is None else self._second.verdict(self._group)
        diversity = (second or own)[1]
        return {
            "model_accuracy": own[0],
            "verifier_accuracy": second and second[0],
            "diversity": fmean(diversity.values()) if diversity else None,
            "class_diversity": {str(label): value for label, value in diversity.items()},
            "gap": self.tally.gap,
            "gaps": self.tally.gaps,
        }
