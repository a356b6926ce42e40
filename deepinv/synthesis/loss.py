"""The synthesis loss and its gradient, in one pass or in micro-batches."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from deepinv.execution.context import Context
from deepinv.execution.optimizer import ScaledOptimizer
from deepinv.execution.precision import to_device
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.kind import OutputKind
from deepinv.modules.channels import upcast
from deepinv.modules.copies import recording_outputs
from deepinv.modules.outputs import Output
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.reduction import NO_CLASS
from deepinv.synthesis.image_priors import Prior, Shard
from deepinv.synthesis.loss_terms import Batch, Term, summed
from deepinv.torch_internals import pytree

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class SynthesisLoss:
    """The weighted sum of the statistics' divergence, the ``terms`` and the image ``priors``.

    ``teacher`` is frozen, maps images in [0, 1] to outputs of one ``kind``, and is watched by
    ``statistics``. The terms also get the outputs of its ``feature_layers``. ``micro_batch`` counts
    images of full size, and a view of a size in ``areas`` counts as that share of one. Images
    of the ``aimed_classes`` are matched with the statistics of their own class.
    """

    teacher: nn.Module
    statistics: FeatureStatistics
    statistics_weight: float
    context: Context
    terms: Mapping[str, tuple[float, Term]] = field(default_factory=dict)
    priors: Mapping[str, tuple[float, Prior]] = field(default_factory=dict)
    micro_batch: int | None = None
    kind: OutputKind = field(default_factory=Classification)
    feature_layers: Mapping[str, nn.Module] = field(default_factory=dict)
    areas: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    aimed_classes: Collection[int] = ()

    def statistics_labels(self, labels: Tensor) -> Tensor | None:
        """This rank's part of the whole batch's ``labels``, if the statistics go by class."""
        if not self.aimed_classes:
            return None
        own = labels[self.context.group.shard(len(labels))].tolist()
        return torch.tensor([x if x in self.aimed_classes else NO_CLASS for x in own]).long()

    def backward(
        self, images: Tensor, views: Tensor, labels: Tensor, rng: RngKey, optimizer: ScaledOptimizer
    ) -> Losses:
        """Send the gradient into this rank's ``images``, and return its weighted losses.

        ``labels`` are those of the whole batch. Every rank must call this.
        """
        group = self.context.group
        shard = Shard(images, views, group.share(len(labels)), group)
        losses = {name: weight * prior(shard) for name, (weight, prior) in self.priors.items()}
        # Also keeps a rank with no images in the backward pass of a shared source.
        loss = sum(losses.values(), images[:0].sum())
        area = min(1, self.areas.get(tuple(views.shape[2:]), 1))
        most = int(self.micro_batch / area) if self.micro_batch else len(labels)
        # All ranks take one path, so that their collectives come in one order.
        if group.shard_sizes(len(labels))[0] > most:
            leaves = views.detach().requires_grad_()
            own = self._in_parts(leaves, labels, rng, optimizer, most)
            gradient = torch.zeros_like(views) if leaves.grad is None else leaves.grad
            torch.autograd.backward([optimizer.scaled(loss), views], [None, gradient])  # type: ignore[list-item]
        else:
            with self.statistics:
                answer = self._forward(views)
            gap = self.statistics.loss(self.statistics_labels(labels))
            own = {"statistics": self.statistics_weight * gap}
            own |= self._terms(views, answer, labels, rng, group.shard(len(labels)))
            optimizer.scaled(torch.stack([*own.values(), loss]).sum()).backward()
        return {name: value.detach() for name, value in (own | losses).items()}

    def _forward(self, views: Tensor) -> tuple[Output, dict[str, Output]]:
        """The teacher's output, and its features."""
        if not len(views):  # many models cannot take an empty batch
            return None, {}
        with self.context.precision.autocast(), recording_outputs(self.feature_layers) as features:
            output = self.teacher(views)
        return pytree.tree_map_only(Tensor, upcast, output), features

    def _terms(
        self,
        views: Tensor,
        answer: tuple[Output, dict[str, Output]],
        labels: Tensor,
        rng: RngKey,
        indices: slice,
    ) -> Losses:
        if not len(views):
            return dict.fromkeys(self.terms, views.new_zeros(()))
        targets, logits = to_device(labels[indices], views.device), self.kind.scores(answer[0])
        batch = Batch(views, targets, logits, rng, indices, *answer)
        share = self.context.group.share(len(labels))
        with self.context.precision.autocast():
            return {
                name: weight * (summed(term, batch) * share)
                for name, (weight, term) in self.terms.items()
            }

    def _in_parts(
        self, views: Tensor, labels: Tensor, rng: RngKey, optimizer: ScaledOptimizer, most: int
    ) -> Losses:
        def run(start: int) -> tuple[Output, dict[str, Output]]:
            rng.at("part", start).seed_torch(views.device)
            return self._forward(views[start : start + most])

        starts, own = range(0, len(views), most), self.statistics_labels(labels)
        by_part = None if own is None else [own[start : start + most] for start in starts]
        parts = self.statistics.micro_batches(run, starts, by_part)
        totals = dict.fromkeys(self.terms, views.new_zeros(()))
        offset = self.context.group.shard(len(labels)).start
        for start, (answer, gap) in zip(starts, parts, strict=True):
            rng.at("part", start).seed_torch(views.device)  # for terms that draw
            some = views[start : start + most]
            indices = slice(offset + start, offset + start + len(some))
            terms = self._terms(some, answer, labels, rng, indices)
            loss = torch.stack([self.statistics_weight * gap, *terms.values()]).sum()
            optimizer.scaled(loss).backward()
            totals = {name: total + terms[name].detach() for name, total in totals.items()}
        return {"statistics": self.statistics_weight * parts.loss, **totals}
