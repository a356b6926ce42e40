"""Prune a copy of a model: rank channels, measure the damage of cuts, cut, and refit."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.least_squares import Views, gram_hint
from deepinv.compression.pruning.allocation import allocate, macs_after
from deepinv.compression.pruning.channel_groups import ChannelGroup, find_channel_groups, plan_for
from deepinv.compression.pruning.layers import LayerFit, TracedLayer, trace, watching
from deepinv.compression.pruning.refit import DAMPING, SCARCE_DAMPING, refit, stretches
from deepinv.compression.pruning.saliency import (
    Ranking,
    Saliency,
    output_importance,
    output_shifts,
    pullbacks,
    rank_channels,
)
from deepinv.distributed.collectives import all_reduce_sum, broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context, setting
from deepinv.evaluation.cost import count_macs
from deepinv.events.job import Progress, silently
from deepinv.models.weights.channel_plan import Plan, apply_plan, computed_weights
from deepinv.modules.copies import faithful_copy

_MEASURED_SHARES = (0.125, 0.25, 0.5, 0.75)  # of a group's channels
_CLASSES_SEEN, _FEWEST_POSITIONS = 3, 16  # the first is for each position
_MOST_UNSEEN = 10
_IMPORTANCE_VIEWS, _DAMAGE_VIEWS = 32, 128


def _measured_cuts(group: ChannelGroup) -> list[int]:
    cuts = np.array(group.cuts[1:])
    return sorted({int(cuts[abs(cuts - one * group.width).argmin()]) for one in _MEASURED_SHARES})


def _stage_positions(layers: Mapping[str, TracedLayer]) -> dict[str, float]:
    """For each layer, the most positions that it or a later one has.

    A squeeze-and-excitation gate has one position, but is no later than the map that it scales.
    """
    own = (one.macs / one.module.weight.numel() for one in reversed(list(layers.values())))
    return dict(zip(reversed(list(layers)), accumulate(own, max), strict=True))


def _excluded_layers(network: nn.Module, exclude: Sequence[str]) -> set[str]:
    """The modules with weights or statistics that ``exclude`` covers under any of their names."""
    holders = {
        name: one
        for name, one in network.named_modules(remove_duplicate=False)
        if name and [*one.parameters(recurse=False), *one.buffers(recurse=False)]
    }
    excluded = {holders[name] for name in excluded_names(exclude, list(holders))}
    return {name for name, one in holders.items() if one in excluded}


class Pruner:
    """Structured pruning of copies of one model. Every rank must make the same calls.

    Refuses at once a ``ratio`` that cannot be reached; ``most`` is the largest that can.
    ``teacher`` has a ``network``. The modules in it that a glob in ``exclude`` covers keep their
    shapes and weights.
    """

    def __init__(
        self, teacher: Any, ratio: float, example: Tensor, world: World, exclude: Sequence[str] = ()
    ) -> None:
        with world.sync_errors(), error_context(f"{setting('ratio')}={ratio}"):
            self._teacher: Any = faithful_copy(teacher.with_all_outputs()).eval()
            self._plain: Plan = {name: {} for name in computed_weights(teacher.network)}
            apply_plan(self._teacher.network, self._plain)
            self._excluded = excluded = _excluded_layers(self._teacher.network, exclude)
            layers = trace(self._teacher, self._teacher.network, example)
            groups = find_channel_groups(self._teacher, layers, example) if world.is_main else []
            groups = [one for one in groups if excluded.isdisjoint(k for k, _ in one.indices)]
            for name, layer in layers.items():  # a refit may not move an excluded BatchNorm's mean
                layers[name] = layer._replace(norm=None) if layer.norm in excluded else layer
            total = count_macs(self._teacher.requires_grad_(False), example)
        # A check that one rank's rounding decides otherwise must not part the ranks.
        plain = {name: one.is_plain for name, one in layers.items()}
        self._groups, plain = broadcast_object((groups, plain), world.host_group)
        self._layers = {name: one._replace(is_plain=plain[name]) for name, one in layers.items()}
        self._readers = {k: layers[k] for group in self._groups for k in group.readers}
        self._positions = _stage_positions(layers)
        self._total, self._pixels = total, example[0, 0].numel()
        most = macs_after(layers, {}) - macs_after(layers, {k: k.cuts[-1] for k in self._groups})
        self.most = most / max(total, 1)
        if ratio > self.most:
            raise UserError(
                f"{setting('ratio')}={ratio}: at most {int(1000 * self.most) / 1000} of "
                "this model's multiply-accumulates can be removed by whole channels"
                + f" outside {setting('exclude')}"
                * bool(exclude)
            )

    @torch.no_grad()
    def _grams(self, views: Views, progress: Progress) -> dict[str, LayerFit]:
        counts = {name: one.views_needed(self._pixels) for name, one in self._readers.items()}
        fits = {k: LayerFit(one, one.module, counts[k]) for k, one in self._readers.items()}

        def add(name: str, x: Tensor, output: Tensor) -> None:
            if start < counts[name]:
                fits[name].add_batch(x, output, len(images), start, solve=False)

        with watching({name: one.module for name, one in self._readers.items()}, add):
            for start in progress("measuring channels", views.starts(max(counts.values()))):
                self._teacher(images := views.at(start))
        return fits

    @torch.no_grad()
    def _rank(self, views: Views, progress: Progress) -> dict[ChannelGroup, Ranking]:
        importance = output_importance(self._teacher, self._readers, views, _IMPORTANCE_VIEWS)
        fits, rankings = self._grams(views, progress), {}
        waiting = Counter(name for group in self._groups for name in group.readers)
        for fit in fits.values():
            fit.finish(views.group, DAMPING, SCARCE_DAMPING)
        for group in progress("ranking channels", self._groups):
            readers = {}
            for name in group.readers:
                waiting[name] -= 1
                fit, weight = (
                    fits[name] if waiting[name] else fits.pop(name),
                    self._layers[name].module.weight,
                )
                with gram_hint(name, self._layers[name].width):
                    inverse = torch.cholesky_inverse(torch.linalg.cholesky(fit.gram[0] / fit.rows))
                readers[name] = Saliency(
                    fit.matrix[0], inverse, importance[name], weight[0, 0].numel()
                )
            rankings[group] = rank_channels(group, readers, _measured_cuts(group), weight.dtype)
        return rankings

    @torch.no_grad()
    def _damage(
        self, rankings: dict[ChannelGroup, Ranking], views: Views, progress: Progress
    ) -> dict[ChannelGroup, dict[int, float]]:
        """The squared error of the output after each group's cuts, with its readers refitted.

        A few cuts are measured. Between them, it follows the readers' own errors.
        """
        like = next(iter(self._readers.values())).module.weight
        sums = {one: like.new_zeros(len(_measured_cuts(one))).double() for one in rankings}
        batches = pullbacks(self._teacher, self._readers, views, _DAMAGE_VIEWS)
        for _ in progress("measuring the damage of cuts", views.starts(_DAMAGE_VIEWS)):
            seen = next(batches)
            for group, ranking in rankings.items():
                shifts = [
                    output_shifts(self._readers[name], seen[name], changes)
                    for name, changes in ranking.changes.items()
                ]
                sums[group] += torch.stack(shifts).sum(0).square().sum(0)
        damage = {}
        for group, (_, costs, _) in rankings.items():
            all_reduce_sum(sums[group], views.group)
            cuts = _measured_cuts(group)
            factors = np.interp(group.cuts, cuts, (sums[group].cpu() / costs[cuts]).numpy())
            harms = np.maximum.accumulate(costs[group.cuts].numpy() * factors) * self._unseen(
                group.readers
            )
            damage[group] = dict(zip(group.cuts, harms.tolist(), strict=True))
        return damage

    def _unseen(self, names: Iterable[str]) -> float:
        """How much the errors of these layers on synthetic images flatter them.

        The images show few of many classes, so they leave silent the channels that layers with few
        positions have for the others. The constants were fitted on an ImageNet ResNet-18.
        """
        positions = min(self._positions[name] for name in names)
        seen = _CLASSES_SEEN * max(positions, _FEWEST_POSITIONS)
        return (1 + len(self._teacher.classes) / seen) ** 2

    def survey(
        self, views: Views, held_back: Views, progress: Progress = silently
    ) -> Callable[[float], Plan]:
        """A function that gives the channels to remove for any ratio.

        Damage is measured on ``held_back`` views, which no fit sees.
        """
        rankings = self._rank(views, progress)
        damage = self._damage(rankings, held_back, progress)
        orders = {group: one.order for group, one in rankings.items()}

        def choose(ratio: float) -> Plan:
            cuts = allocate(damage, self._layers, ratio * self._total)
            plan = plan_for((group, orders[group][:cut]) for group, cut in cuts.items())
            return broadcast_object(self._plain | plan, views.group)

        return choose

    def refits(self, student: Any, plan: Plan, views: Views) -> list[Callable[[], None]]:
        """The passes that mend ``student``, a copy of the teacher cut by ``plan``, in order."""
        spared = self._excluded.union(self._after_last_cut(plan))
        layers = {name: one for name, one in self._layers.items() if name not in spared}
        return [
            partial(refit, self._teacher, student, stretch, plan, views)
            for stretch in stretches(layers, plan)
        ]

    def _after_last_cut(self, plan: Plan) -> list[str]:
        """Layers that are best left as they are: they know of classes that no image here shows."""
        return list(takewhile(lambda name: "in" not in plan.get(name, ()), reversed(self._layers)))

    def fixed_layers(self, plan: Plan) -> list[str]:
        """Those that a recovery must not train: they are excluded, or would forget some classes."""
        coarse = [name for name in self._layers if self._unseen([name]) > _MOST_UNSEEN]
        fixed = list(dict.fromkeys([*coarse, *self._after_last_cut(plan)]))
        leaves_some = self._layers.keys() - self._excluded - set(fixed)
        return [*(fixed if leaves_some else ()), *sorted(self._excluded)]
