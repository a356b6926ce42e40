"""Measure, on images, the order in which each group's channels should go and what that costs.

A cut's *cost* is the error in the layers that read the group. Its *damage* is the mean squared
error in the model's output, which is measured for only a few cuts.
"""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinv.compression.least_squares import Views, gram_hint
from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import LayerFit, TracedLayer, modules_of
from deepinv.compression.pruning.refit import DAMPING, SCARCE_DAMPING
from deepinv.compression.pruning.saliency import Ranking, Saliency, rank_channels
from deepinv.compression.pruning.sensitivity import output_importance, output_shifts, pull_back
from deepinv.distributed.collectives import all_gather_objects, all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.execution.progress import Progress
from deepinv.modules.watching import watching_products

_MEASURED_SHARES = (0.125, 0.25, 0.5, 0.75)  # of a group's channels. Other cuts are interpolated
IMPORTANCE_VIEWS = 32  # few will do, as the importance only weighs a reader's outputs
DAMAGE_VIEWS = 128  # each view gives one random sample of a cut's damage


def _measured_cuts(group: ChannelGroup) -> list[int]:
    """The group's cuts that lie nearest to the measured shares."""
    cuts = np.array(group.cuts[1:])
    nearest = set()
    for share in _MEASURED_SHARES:
        distances = abs(cuts - share * group.width)
        nearest.add(int(cuts[distances.argmin()]))
    return sorted(nearest)


def _readers(
    groups: Sequence[ChannelGroup], layers: Mapping[str, TracedLayer]
) -> dict[str, TracedLayer]:
    return {name: layers[name] for group in groups for name in group.readers}


def _gram_matrices(
    teacher: Any, layers: Mapping[str, TracedLayer], views: Views, progress: Progress
) -> dict[str, LayerFit]:
    """The damped Gram matrix of each layer's inputs, over all ranks."""
    _, height, width = teacher.input_size
    view_counts = {name: layer.views_needed(height * width) for name, layer in layers.items()}
    fits = {
        name: LayerFit(layer, layer.module, view_counts[name]) for name, layer in layers.items()
    }

    def add_batch(images: Tensor, start: int) -> None:
        def add_inputs(name: str, x: Tensor, output: Tensor) -> None:
            if start < view_counts[name]:
                fits[name].add_inputs(x, output, len(images), seed=start)

        with watching_products(modules_of(layers), add_inputs):
            teacher(images)

    for start in progress.iterate("measuring channels", views.starts(max(view_counts.values()))):
        add_batch(views.at(start), start)
    for fit in fits.values():
        fit.finish(views.group, DAMPING, SCARCE_DAMPING)
    return fits


def _saliency(name: str, layer: TracedLayer, fit: LayerFit, importance: Tensor) -> Saliency:
    # A reader is never a grouped convolution, so its fit has one Gram matrix.
    with gram_hint(name, layer.width):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(fit.gram[0] / fit.rows))
    return Saliency(fit.matrix[0], inverse, importance, kernel=layer.module.weight[0, 0].numel())


def _local_groups(
    groups: Sequence[ChannelGroup], layers: Mapping[str, TracedLayer], ranks: Group
) -> list[ChannelGroup]:
    """The groups whose channels this process ranks.

    The groups are dealt out from the slowest on, each to the process with the least work so far.
    """

    def work(group: ChannelGroup) -> int:
        return sum(layers[name].width ** 3 for name in group.readers)

    groups_by_rank: list[list[ChannelGroup]] = [[] for _ in range(ranks.size)]
    work_by_rank = [0] * ranks.size
    for group in sorted(groups, key=work, reverse=True):
        least_busy = work_by_rank.index(min(work_by_rank))
        groups_by_rank[least_busy].append(group)
        work_by_rank[least_busy] += work(group)
    return groups_by_rank[ranks.rank]


def _on_device(ranking: Ranking, device: torch.device) -> Ranking:
    changes = {name: change.to(device) for name, change in ranking.changes.items()}
    return ranking._replace(changes=changes)


def _gather_rankings(
    local: Mapping[ChannelGroup, Ranking],
    groups: Sequence[ChannelGroup],
    ranks: Group,
    device: torch.device,
) -> dict[ChannelGroup, Ranking]:
    """The rankings of all ``groups`` on the ``device``, from each rank's ``local`` ones."""
    # Groups are compared by identity, which pickling loses, so their indices are sent.
    sent = {groups.index(group): _on_device(local[group], torch.device("cpu")) for group in local}
    by_index = ChainMap(*all_gather_objects(sent, ranks))
    return {group: _on_device(by_index[index], device) for index, group in enumerate(groups)}


@torch.no_grad()
def rank_groups(
    teacher: Any,
    layers: Mapping[str, TracedLayer],
    groups: Sequence[ChannelGroup],
    views: Views,
    progress: Progress,
) -> dict[ChannelGroup, Ranking]:
    """The order in which each group's channels should go. Every rank must call this."""
    readers = _readers(groups, layers)
    importance = output_importance(teacher, readers, views, IMPORTANCE_VIEWS)
    fits = _gram_matrices(teacher, readers, views, progress)
    local_groups = _local_groups(groups, layers, views.group)
    uses_left = Counter(name for group in local_groups for name in group.readers)
    fits = {name: fits[name] for name in uses_left}  # frees those that only other ranks need
    rankings = {}
    for group in progress.iterate("ranking channels", local_groups):
        saliencies = {}
        for name in group.readers:
            saliencies[name] = _saliency(name, readers[name], fits[name], importance[name])
            uses_left[name] -= 1
            if uses_left[name] == 0:
                del fits[name]  # a Gram matrix is large
        dtype = readers[group.readers[0]].module.weight.dtype
        rankings[group] = rank_channels(group, saliencies, _measured_cuts(group), dtype)
    device = next(iter(readers.values())).module.weight.device
    return _gather_rankings(rankings, groups, views.group, device)


def _interpolate_damage(
    group: ChannelGroup, costs: Tensor, measured_damage: Tensor
) -> dict[int, float]:
    """The damage of every cut. Between the measured ones, it follows the readers' ``costs``."""
    measured_cuts = _measured_cuts(group)
    damage_per_cost = (measured_damage / costs[measured_cuts]).numpy()
    damage = costs[group.cuts].numpy() * np.interp(group.cuts, measured_cuts, damage_per_cost)
    never_falling = np.maximum.accumulate(damage)
    return dict(zip(group.cuts, never_falling.tolist(), strict=True))


@torch.no_grad()
def measure_damage(
    teacher: Any,
    layers: Mapping[str, TracedLayer],
    rankings: Mapping[ChannelGroup, Ranking],
    views: Views,
    progress: Progress,
) -> dict[ChannelGroup, dict[int, float]]:
    """The mean squared error of the output after each group's cuts, with its readers refitted.

    Every rank must call this.
    """
    readers = _readers(list(rankings), layers)
    device = next(iter(readers.values())).module.weight.device
    squared_errors = {
        group: torch.zeros(len(_measured_cuts(group)), dtype=torch.float64, device=device)
        for group in rankings
    }
    for start in progress.iterate("measuring the damage of cuts", views.starts(DAMAGE_VIEWS)):
        pullbacks = pull_back(teacher, readers, views.at(start), seed=start)
        for group, ranking in rankings.items():
            shifts_by_reader = [
                output_shifts(readers[name], pullbacks[name], changes)
                for name, changes in ranking.changes.items()
            ]
            shifts = torch.stack(shifts_by_reader).sum(0)  # (images, cuts)
            squared_errors[group] += shifts.square().sum(0)

    damage = {}
    for group, ranking in rankings.items():
        all_reduce_sum(squared_errors[group], views.group)
        means = squared_errors[group].cpu() / DAMAGE_VIEWS
        damage[group] = _interpolate_damage(group, ranking.costs, means)
    return damage
