"""Prune a copy of a classifier: rank, cut, and refit the layers that follow."""

import copy
from contextlib import suppress
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares.views import Views
from deepinv.compression.pruning import layers as weighted
from deepinv.compression.pruning.channel_groups import find_channel_groups
from deepinv.compression.pruning.saliency import DAMPING, choose, macs_after, measure_saliency
from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError
from deepinv.evaluation.cost import count_macs
from deepinv.models.channel_plan import Plan, apply_plan, kept


class _Reached(Exception):
    """Ends a forward pass at the layer of interest."""


def _at_layer(model: nn.Module, layer: nn.Module, images: Tensor) -> list[Tensor]:
    seen: list[Tensor] = []

    def see(_: str, x: Tensor, output: Tensor) -> None:
        seen.extend((x, output))
        raise _Reached

    with weighted.watching({"": layer}, see), suppress(_Reached):
        model(images)
    return seen


class Pruner:
    """Structured pruning of copies of one model.

    Refuses at once a ``ratio`` that cannot be reached. ``teacher`` has a ``network``.
    """

    def __init__(self, teacher: Any, ratio: float, example: Tensor) -> None:
        self._teacher: Any = copy.deepcopy(teacher).eval()
        self._layers = weighted.trace(self._teacher, self._teacher.network, example)
        self._groups = find_channel_groups(self._teacher, self._layers, example)
        self._teacher.requires_grad_(False)
        total = count_macs(self._teacher, example)
        spare = {group: group.width - group.fewest for group in self._groups}
        most = macs_after(self._layers, {}) - macs_after(self._layers, spare)
        self._saving = ratio * total
        if self._saving > most:
            raise UserError(
                f"at most {int(1000 * most / max(total, 1)) / 1000} of this model's "
                "multiply-accumulates can be removed by whole channels"
            )
        self._fewest_views = max(64, 2**20 // example[0, 0].numel())

    def _views_for(self, name: str) -> int:
        """Eight rows for each weight, if 1,024 images give that many."""
        layer = self._layers[name]
        weight = layer.module.weight
        return min(
            1024, max(self._fewest_views, 8 * weight[0].numel() * weight.numel() // layer.macs)
        )

    def prune(self, student: Any, views: Views) -> Plan:
        """Cut ``student``, a copy of the teacher, in place. Every rank must call this."""
        names = {name for group in self._groups for name in group.readers}
        layers = {name: one for name, one in self._layers.items() if name in names}
        batches = views(max(map(self._views_for, layers)))
        readers = measure_saliency(self._teacher, layers, batches, views.group)
        plan = all_gather_objects(
            choose(self._groups, readers, self._layers, self._saving), views.group
        )[0]
        apply_plan(student.eval().network, plan)
        for name in dropwhile(lambda name: "in" not in plan.get(name, ()), self._layers):
            if self._layers[name].is_plain:
                self._refit(student, name, plan, views)
        return plan

    @torch.no_grad()
    def _refit(self, student: Any, name: str, plan: Plan, views: Views) -> None:
        """Fit the layer, on what now reaches it, to what the teacher's gives."""
        pruned, original = student.network.get_submodule(name), self._layers[name].module
        shape, fit = weighted.geometry(pruned), weighted.regression(pruned)
        outputs = torch.tensor(
            kept(plan, name, "out", len(original.weight)), device=fit.gram.device
        )
        for images in views(self._views_for(name)):
            x, output = _at_layer(student, pruned, images)
            target = _at_layer(self._teacher, original, images)[1]
            target = target.index_select(1 if shape.kernel else -1, outputs)
            fit.add(weighted.patches(pruned, x), shape.rows(target - output))
        fit.finish(views.group, DAMPING)
        solution = fit.solution().flatten(0, 1)
        pruned.weight.copy_(solution[:, : pruned.weight[0].numel()].reshape(pruned.weight.shape))
        if pruned.bias is not None:
            pruned.bias.copy_(solution[:, -1])

    def features(self, plan: Plan) -> dict[str, list[int]]:
        """The layers whose inputs a student should match, with the channels that it has of each.

        They are those between blocks. Inside one, fewer channels must be free to do more work.
        """
        inner = {group.readers[0] for group in self._groups if len(group.readers) == 1}
        names = [name for name, one in self._layers.items() if one.is_plain][1:]
        names = [name for name in names if name not in inner] or names
        modules = {name: self._layers[name].module for name in names}
        return {
            name: kept(plan, name, "in", layer.weight.shape[1])
            for name, layer in modules.items()
            if getattr(layer, "groups", 1) == 1
        }
