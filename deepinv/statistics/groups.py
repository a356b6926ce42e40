"""The losses of consecutive groups of samples, which went through the model as one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.execution.precision import to_device
from deepinv.statistics.reduction import Reduction
from deepinv.statistics.tables import Table


class GroupLosses(NamedTuple):
    """``losses`` has a row for each group and ``counts`` for each sample. Columns are layers."""

    sizes: list[int]
    layers: list[str]
    losses: Tensor
    counts: Tensor

    def mean(self, ranks: Group) -> dict[str, Tensor]:
        """Each layer's loss, averaged over the groups of all ``ranks``, and detached."""
        losses = self.losses.detach()
        sums = torch.stack([x.sum(0) for x in (losses, self.counts, torch.ones_like(losses))])
        total, counts, groups = gather(sums, ranks).sum(0)
        layers = zip(self.layers, total / groups, counts.tolist(), strict=True)
        return {name: loss for name, loss, count in layers if count}


def size_list(sizes: Sequence[int] | Tensor) -> list[int]:
    given = torch.as_tensor(sizes)
    if given.ndim != 1 or (len(given) and given.is_floating_point()) or (given < 0).any():
        raise ValueError(f"sizes must hold the number of samples in each group, not {sizes}")
    return given.long().tolist()


def group_losses(reduction: Reduction, sizes: list[int], labels: list[int] | None) -> GroupLosses:
    """The operators that this takes do not depend on the number of groups or of samples."""
    layers, count = list(reduction.layout.sizes), sum(sizes)
    if labels is not None:
        reduction.check_labels(labels)
        if len(labels) != count:
            raise ValueError(f"the groups have {count} samples, but there are {len(labels)} labels")
    samples = reduction.samples(count)
    if not sizes:
        return GroupLosses(sizes, layers, samples.count + samples.mean.sum(), samples.count)
    group_of_sample = torch.repeat_interleave(torch.tensor(sizes))

    def whole() -> Tensor:
        return reduction.losses(reduction.pooled_rows(samples, group_of_sample, len(sizes)))

    if labels:
        by_class = _class_losses(reduction, samples, group_of_sample, labels, len(sizes))
        losses = reduction.by_class_or_whole(by_class, whole)
    else:
        losses = whole()
    return GroupLosses(sizes, layers, losses, samples.count)


def _class_losses(
    reduction: Reduction, samples: Table, group_of_sample: Tensor, labels: list[int], groups: int
) -> Tensor:
    """For each group, the mean over the classes in it. A *cell* is one class of one group."""
    classes, class_of_sample = torch.tensor(labels).unique(return_inverse=True)
    codes = group_of_sample * len(classes) + class_of_sample
    cells, cell_of_sample = codes.unique(return_inverse=True)
    group_of_cell, label_of_cell = cells // len(classes), classes[cells % len(classes)]
    measured = reduction.pooled_rows(samples, cell_of_sample, len(cells))
    losses = reduction.losses(measured, reduction.class_targets(label_of_cell))
    cells_in_group = to_device(group_of_cell.bincount(minlength=groups), losses.device)
    sums = losses.new_zeros(groups, losses.shape[1])
    sums = sums.index_add(0, to_device(group_of_cell, losses.device), losses)
    return sums / cells_in_group.clamp(min=1)[:, None]
