"""How often a model gives images their class, and how varied each class looks to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel


@contextmanager
def _head_inputs(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """The latest input of a linear layer, by the layer's number of outputs."""
    seen: dict[int, Tensor] = {}

    def keep(layer: nn.Linear, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        seen[layer.out_features] = (*args, *kwargs.values())[0]

    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    handles = [layer.register_forward_pre_hook(keep, with_kwargs=True) for layer in heads]
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()


class ClassMetrics:
    """A model's top-1 accuracy and each class's diversity, from one running sum per class.

    Diversity is the mean cosine distance between two images of one class, in the features that
    the model's last linear layer reads (its logits, if it has none). For n unit vectors, the mean
    cosine of a pair is (|sum|**2 - n) / (n * (n - 1)).
    """

    def __init__(self, model: ImageModel) -> None:
        self._model, self._size = model, model.input_size
        self._correct = self._count = 0
        self._sums: dict[int, tuple[int, Tensor]] = {}

    @torch.no_grad()
    def add(self, images: Tensor, labels: Tensor) -> None:
        if not len(images):
            return
        if images.shape[2:] != self._size[1:]:
            images = F.interpolate(images, self._size[1:], mode="bilinear", antialias=True)
        with _head_inputs(self._model) as seen:
            logits = self._model.kind.scores(self._model(images))
        features = seen.get(logits.shape[1], logits)
        if features.ndim != 2 or len(features) != len(images):
            features = logits
        features, labels = F.normalize(features.cpu().double()), labels.cpu()
        if self._model.kind.has_classes:
            self._correct += int((logits.argmax(1).cpu() == labels).sum())
            self._count += int((labels >= 0).sum())
        for label in labels.unique().tolist():
            members = features[labels == label]
            _add(self._sums, label, len(members), members.sum(0))

    def own_state(self) -> State:
        sums = [[label, count, total] for label, (count, total) in self._sums.items()]
        return {"correct": self._correct, "count": self._count, "sums": sums}

    def take_over(self, states: list[State]) -> None:
        """Count what the ranks of an earlier start had seen."""
        for state in states:
            self._correct += state["correct"]
            self._count += state["count"]
            for entry in state["sums"]:
                _add(self._sums, *entry)

    def compute(self, group: Group) -> tuple[float | None, dict[int, float]]:
        """Top-1 in percent, and the diversity of each class with two images, over all ranks."""
        ranks = all_gather_objects((self._correct, self._count, self._sums), group)
        sums: dict[int, tuple[int, Tensor]] = {}
        for *_, own in ranks:
            for label, (count, total) in own.items():
                _add(sums, label, count, total)
        diversity = {
            label: 1 - (float(total.square().sum()) - count) / (count * (count - 1))
            for label, (count, total) in sorted(sums.items())
            if count > 1
        }
        correct, labelled = (sum(rank[column] for rank in ranks) for column in (0, 1))
        return 100 * correct / labelled if labelled else None, diversity


def _add(sums: dict[int, tuple[int, Tensor]], label: int, count: int, total: Tensor) -> None:
    before = sums.get(label, (0, 0))
    sums[label] = before[0] + count, before[1] + total
