"""The synthesis loop: optimise an image source against weighted terms, a batch at a time."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import gather_shards
from deepinv.runtime.channels import widened
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.precision import Descent
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.synthesis.generator import Generator
from deepinv.synthesis.terms import Batch, Term

Augment = Callable[[Tensor, Draws, slice], Tensor]


class Round(NamedTuple):
    """The whole batch, on every rank, and this rank's weighted losses at the last step."""

    images: Tensor
    labels: Tensor
    losses: dict[str, Tensor]


class Synthesis:
    """``teacher`` is frozen, maps images in [0, 1] to logits, and is watched by ``statistics``."""

    def __init__(
        self,
        teacher: nn.Module,
        statistics: FeatureStatistics,
        source: Generator,
        optimiser: torch.optim.Optimizer,
        augment: Augment,
        context: Context,
    ) -> None:
        self._teacher, self._statistics, self._source = teacher, statistics, source
        self._augment, self._context = augment, context
        self._parallel = context.world.data_parallel(source)
        self._descent = Descent(optimiser, context.precision)

    def run(
        self, index: int, labels: Tensor, steps: int, terms: Mapping[str, tuple[float, Term]]
    ) -> Round:
        """Make batch number ``index``, with one image for each of ``labels``, on all ranks."""
        context, total = self._context, len(labels)
        shard, share = context.group.shard(total), context.group.share(total)
        targets = labels[shard].to(context.world.device)
        self._descent.forget(self._source.restart(context.draws.at("source", index)))
        for step in range(steps):
            draws = context.begin("synthesis", index, step)
            with context.precision.autocast():
                images = self._parallel(shard)
                views = self._augment(images, draws, shard)
                with self._statistics:
                    logits = widened(self._teacher(views))
                batch = Batch(views, targets, logits, self._statistics, share)
                losses = {name: weight * term(batch) for name, (weight, term) in terms.items()}
            self._descent.step(torch.stack(list(losses.values())).sum())
        whole = gather_shards(images.detach(), total, context.group)
        return Round(whole, labels, {name: loss.detach() for name, loss in losses.items()})


def balanced_labels(start: int, count: int, classes: int) -> Tensor:
    """Labels for images ``start`` to ``start + count`` of a run: the classes in turn."""
    return torch.arange(start, start + count) % classes
