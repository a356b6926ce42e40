"""How often a model gives images their class, and how varied each class looks to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.distributed.collectives import all_gather_objects, all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.execution.state import State
from deepinv.models.image_model import ImageModel

# Unit vectors are rounded to multiples of this. In float64, two million of them then add up
# exactly, so a sum does not depend on the ranks, or on where a job was resumed.
_RESOLUTION = 2.0**-32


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
        self._members: Counter[int] = Counter()
        self._sums: dict[int, Tensor] = {}

    @torch.no_grad()
    def add(self, images: Tensor, labels: Tensor) -> None:
        if not len(images):
            return
        if images.shape[2:] != self._size[1:]:
            images = F.interpolate(images, self._size[1:], mode="bilinear", antialias=True)
        with _head_inputs(self._model) as seen:
            logits = self._model.kind.scores(self._model(images))
        features = seen.get(logits.shape[1], logits)
        features = torch.atleast_2d(features)  # a model may squeeze a batch of one away
        if features.ndim != 2 or len(features) != len(images):
            features = logits
        labels = labels.cpu()
        if self._model.kind.has_classes:
            self._correct += int((logits.argmax(1).cpu() == labels).sum())
            self._count += int((labels >= 0).sum())
        vectors = (F.normalize(features.cpu().double()) / _RESOLUTION).round() * _RESOLUTION
        for label, vector in zip(labels.tolist(), vectors, strict=True):
            self._add_to_class(label, 1, vector)

    def _add_to_class(self, label: int, members: int, total: Tensor) -> None:
        self._members[label] += members
        if label in self._sums:
            self._sums[label] += total
        else:
            self._sums[label] = total.clone()

    def _class_sums(self, group: Group) -> list[tuple[int, int, Tensor]]:
        """Each class's label, number of images and sum. The ranks add them up as one table."""
        members = sum(all_gather_objects(self._members, group), Counter[int]())
        if not members:
            return []
        local_width = max(map(len, self._sums.values()), default=0)
        zeros = torch.zeros(max(all_gather_objects(local_width, group)), dtype=torch.float64)
        labels = sorted(members)
        table = torch.stack([self._sums.get(label, zeros) for label in labels])
        table = table.to(self._model.mean.device)
        all_reduce_sum(table, group)
        totals = zip(labels, table.cpu(), strict=True)
        return [(label, members[label], total) for label, total in totals]

    def merged_state(self, group: Group) -> State:
        """What all ranks have seen together. Every rank must call this."""
        correct, counts = zip(*all_gather_objects((self._correct, self._count), group), strict=True)
        return {"correct": sum(correct), "count": sum(counts), "sums": self._class_sums(group)}

    def take_over(self, states: list[State]) -> None:
        """Count what an earlier start had seen. Give each of its states to only one rank."""
        for state in states:
            self._correct += state["correct"]
            self._count += state["count"]
            for label, members, total in state["sums"]:
                self._add_to_class(label, members, total)

    def compute(self, group: Group) -> tuple[float | None, dict[int, float]]:
        """Top-1 in percent, and the diversity of each class with two images, over all ranks."""
        state = self.merged_state(group)
        diversity = {
            label: 1 - (float(total.square().sum()) - members) / (members * (members - 1))
            for label, members, total in state["sums"]
            if members > 1
        }
        return 100 * state["correct"] / state["count"] if state["count"] else None, diversity
