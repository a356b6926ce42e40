"""The synthesis loss and its gradient, in one pass or in micro-batches."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.execution.precision import Precision, to_device
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.kind import OutputKind
from deepinv.modules.channels import upcast
from deepinv.modules.copies import recording_outputs
from deepinv.modules.outputs import Output
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.reduction import NO_CLASS
from deepinv.synthesis.image_priors import ImagePrior, Rendered
from deepinv.synthesis.loss_terms import Batch, Term, summed
from deepinv.synthesis.stack import Stack
from deepinv.torch_internals import pytree

Losses = dict[str, Tensor]
Scale = Callable[[Tensor], Tensor]  # from a loss to the value on which to call backward


class _Answer(NamedTuple):
    """The teacher's input and output, and the outputs of the layers that the terms ask for."""

    views: Tensor
    output: Output
    features: dict[str, Output]


@dataclass(frozen=True)
class StatisticsTerm:
    """The divergence that ``recorder`` measures in the teacher, times ``weight``.

    An image of one of the ``classes_with_targets`` is matched with its own class's statistics.
    """

    recorder: FeatureStatistics
    weight: float
    classes_with_targets: Collection[int] = ()

    def classes_of(self, labels: Tensor) -> Tensor | None:
        """The labels to give the recorder, which needs none unless it goes by class."""
        if not self.classes_with_targets:
            return None
        has_targets = torch.isin(labels, torch.tensor(list(self.classes_with_targets)))
        return labels.where(has_targets, NO_CLASS)

    def value(self, labels: Tensor, stack: Stack) -> Tensor:
        """Of the latest recording: the mean over the stack's images of their group's loss."""
        if len(stack.groups) == 1:
            return self.weight * self.recorder.loss(self.classes_of(labels))
        losses = self.recorder.group_losses(stack.local_sizes, self.classes_of(labels))
        return self.weight * (losses * stack.group_sizes(losses)).sum() / stack.total


@dataclass(frozen=True)
class SynthesisLoss:
    """The weighted sum of the statistics' divergence, the ``terms`` and the image ``priors``.

    Attributes:
        teacher: A frozen network, from images in [0, 1] to outputs of one ``kind``.
        feature_layers: The layers whose outputs the terms get too.
        micro_batch: The most images of full size to pass through the teacher at once.
        memory_shares: For a smaller size, the share of a full image's memory that a view takes.
    """

    teacher: nn.Module
    precision: Precision
    statistics: StatisticsTerm | None = None
    terms: Mapping[str, tuple[float, Term]] = field(default_factory=dict)
    priors: Mapping[str, tuple[float, ImagePrior]] = field(default_factory=dict)
    kind: OutputKind = field(default_factory=Classification)
    feature_layers: Mapping[str, nn.Module] = field(default_factory=dict)
    micro_batch: int | None = None
    memory_shares: Mapping[tuple[int, ...], float] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.statistics or self.terms or self.priors)

    def backward(self, rendered: Rendered, labels: Tensor, rng: RngKey, scale: Scale) -> Losses:
        """Send the gradient into this rank's images, and return its share of each weighted term.

        ``labels`` are those of this rank's images. All ranks of the stack must call this.
        """
        images, views, stack = rendered
        priors = {name: weight * prior(rendered) for name, (weight, prior) in self.priors.items()}
        # The empty sum keeps a rank without images in the backward pass of a shared source.
        prior_loss = sum(priors.values(), images[:0].sum())
        part_size = self._part_size(rendered)
        if part_size is None:
            losses = self._in_one_pass(rendered, labels, rng)
            scale(torch.stack([*losses.values(), prior_loss]).sum()).backward()
        else:
            leaves = views.detach().requires_grad_()
            losses = self._in_parts(Rendered(images, leaves, stack), labels, rng, scale, part_size)
            gradient = torch.zeros_like(views) if leaves.grad is None else leaves.grad
            # One backward pass through the source, for the priors and for the views' gradient.
            torch.autograd.backward([scale(prior_loss), views], [None, gradient])  # type: ignore[list-item]
        return {name: value.detach() for name, value in (losses | priors).items()}

    def _part_size(self, rendered: Rendered) -> int | None:
        """The size of a micro-batch, if the views need several.

        It goes by the largest shard, so that all ranks run their collectives in one order.
        """
        if self.micro_batch is None:
            return None
        memory_share = self.memory_shares.get(tuple(rendered.views.shape[2:]), 1)
        part_size = max(self.micro_batch, int(self.micro_batch / memory_share))
        largest_shard = max(rendered.stack.ranks.shard_sizes(rendered.stack.total))
        return part_size if largest_shard > part_size else None

    def _forward(self, views: Tensor) -> _Answer:
        if not len(views):  # many models cannot take an empty batch
            return _Answer(views, None, {})
        with self.precision.autocast(), recording_outputs(self.feature_layers) as features:
            output = self.teacher(views)
        return _Answer(views, pytree.tree_map_only(Tensor, upcast, output), features)

    def _terms(
        self, rendered: Rendered, part: slice, answer: _Answer, labels: Tensor, rng: RngKey
    ) -> Losses:
        """What a ``part`` of this rank's views adds to each term."""
        views = answer.views
        if not len(views):
            return dict.fromkeys(self.terms, views.new_zeros(()))
        first = rendered.stack.images.start + part.start
        batch = Batch(
            images=views,
            labels=to_device(labels[part], views.device),
            logits=self.kind.scores(answer.output),
            draws=rng,
            indices=slice(first, first + len(views)),
            output=answer.output,
            features=answer.features,
        )
        with self.precision.autocast():
            return {
                name: weight * (summed(term, batch) * rendered.share)
                for name, (weight, term) in self.terms.items()
            }

    def _in_one_pass(self, rendered: Rendered, labels: Tensor, rng: RngKey) -> Losses:
        with self.statistics.recorder if self.statistics else nullcontext():
            answer = self._forward(rendered.views)
        losses = {}
        if self.statistics:
            losses["statistics"] = self.statistics.value(labels, rendered.stack)
        return losses | self._terms(rendered, slice(0, len(labels)), answer, labels, rng)

    def _in_parts(
        self, rendered: Rendered, labels: Tensor, rng: RngKey, scale: Scale, part_size: int
    ) -> Losses:
        """The losses of one group, with a backward pass for each part."""
        statistics, views = self.statistics, rendered.views
        assert statistics is not None and len(rendered.stack.groups) == 1
        parts = [slice(start, start + part_size) for start in range(0, len(views), part_size)]

        def seed(part: slice) -> None:
            rng.at("part", rendered.stack.images.start + part.start).seed_torch(views.device)

        def forward(part: slice) -> _Answer:
            seed(part)
            return self._forward(views[part])

        classes = statistics.classes_of(labels)
        classes_by_part = None if classes is None else [classes[part] for part in parts]
        passes = statistics.recorder.micro_batches(forward, parts, classes_by_part)
        totals = dict.fromkeys(self.terms, views.new_zeros(()))
        for part, (answer, divergence) in zip(parts, passes, strict=True):
            seed(part)  # for terms that draw
            terms = self._terms(rendered, part, answer, labels, rng)
            scale(torch.stack([statistics.weight * divergence, *terms.values()]).sum()).backward()
            totals = {name: total + terms[name].detach() for name, total in totals.items()}
        return {"statistics": statistics.weight * passes.loss, **totals}
