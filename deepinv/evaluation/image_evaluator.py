"""Measure a set of images as it streams by: its gap per layer, and what models make of it."""

from contextlib import closing
from statistics import fmean
from typing import Any

from torch import Tensor

from deepinv.evaluation.class_metrics import ClassMetrics
from deepinv.execution.context import Context
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import named_layers
from deepinv.statistics.batches import Meter, RunningGaps
from deepinv.statistics.layers import has_running_statistics
from deepinv.statistics.targets import Statistics, Targets


def measured_layers(model: ImageModel, targets: Targets) -> list[str] | None:
    """Those of recorded ``targets``, and of a prior. ``None`` leaves the choice to the recorder."""
    if not Statistics.of(targets).at:
        return None
    layers = named_layers(model.measured())
    return [
        *targets,
        *(k for k, v in layers if k.startswith("prior.") and has_running_statistics(v)),
    ]


def try_layers(model: ImageModel, per_sample: bool, **where: Any) -> None:
    """Raise now what only a pass can show, such as a layer whose first axis is not the batch."""
    with closing(Meter(model.network, per_sample=per_sample, **where)) as meter:
        meter.run(model.normalise(model.mean.new_zeros(3, *model.input_size)))
        if not meter.has_run:
            raise ValueError("none of the layers runs when the model does")
        if per_sample:
            meter.samples(3)


class ImageEvaluator:
    """The gap, accuracy and diversity of a set of images, added shard by shard on every rank.

    The models must be in evaluation mode. They get ``batch_size`` images at a time. ``options``
    are those of ``FeatureStatistics``.
    """

    def __init__(
        self,
        model: ImageModel,
        verifier: ImageModel | None,
        targets: Targets,
        context: Context,
        *,
        batch_size: int,
        **options: Any,
    ) -> None:
        where = {"layers": measured_layers(model, targets), "targets": targets} | options
        self.moments = RunningGaps(model.measured(), context.group, **where)
        self._model = ClassMetrics(model)
        self._verifier = None if verifier is None else ClassMetrics(verifier)
        self._group, self._batch_size = context.group, batch_size

    def add(self, images: Tensor, labels: Tensor) -> None:
        labels = labels.to(images.device)
        size = self._batch_size
        parts = list(zip(images.split(size), labels.split(size), strict=True))
        with self.moments.record():
            for part in parts:
                self._model.add(*part)
        if self._verifier is not None:
            for part in parts:
                self._verifier.add(*part)

    def state_dict(self) -> State:
        """Every rank must call this. Its size does not grow with the ranks or the images."""
        metrics = filter(None, (self._model, self._verifier))
        judges = [[judge.merged_state(self._group)] for judge in metrics]
        return {"tally": self.moments.state_dict(), "judges": judges}

    def load_state_dict(self, state: State) -> None:
        self.moments.load_state_dict(state["tally"])
        for judge, states in zip(
            filter(None, (self._model, self._verifier)), state["judges"], strict=True
        ):
            judge.take_over(states[self._group.rank :: self._group.size])

    def compute(self) -> dict[str, Any]:
        """Diversity is in the verifier's features, or without one in the model's own."""
        own = self._model.compute(self._group)
        second = None if self._verifier is None else self._verifier.compute(self._group)
        diversity = (second or own)[1]
        return {
            "model_accuracy": own[0],
            "verifier_accuracy": second and second[0],
            "diversity": fmean(diversity.values()) if diversity else None,
            "class_diversity": {str(label): value for label, value in diversity.items()},
            "gap": self.moments.gap,
            "gaps": self.moments.gaps,
        }
