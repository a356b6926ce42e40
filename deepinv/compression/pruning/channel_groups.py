"""Channels that must go together, as Torch-Pruning traces them and a trial cut confirms."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.layers import TracedLayer
from deepinv.core.outputs import all_values, tensors_of
from deepinv.models.channel_plan import Plan, apply_plan


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that must be removed together.

    For each layer and side, the indices there of each of ``width`` channels: (width, m).
    """

    width: int
    indices: dict[tuple[str, str], Tensor]

    @property
    def readers(self) -> list[str]:
        return [name for name, side in self.indices if side == "in"]

    @property
    def fewest(self) -> int:
        """The channels that always stay."""
        return min(self.width, max(2, self.width // 16))


def plan_for(dropped: Iterable[tuple[ChannelGroup, list[int]]]) -> Plan:
    plan: Plan = {}
    for group, channels in dropped:
        for (name, side), indices in group.indices.items() if channels else ():
            lost = plan.setdefault(name, {}).setdefault(side, [])
            lost[:] = sorted(lost + indices[channels].flatten().tolist())
    return plan


def _trace_group(graph: Any, root: nn.Module, names: Mapping[nn.Module, str]) -> ChannelGroup:
    rule = graph.get_pruner_of_module(root)
    width = rule.get_out_channels(root)
    indices = {}
    for item in graph.get_pruning_group(root, rule.prune_out_channels, list(range(width))):
        layer = item.dep.target.module
        if layer in names:
            by_root = defaultdict(list)
            for index, channel in zip(item.idxs, item.root_idxs, strict=True):
                by_root[channel].append(index)
            side = "out" if graph.is_out_channel_pruning_fn(item.dep.handler) else "in"
            indices[names[layer], side] = torch.tensor([by_root[i] for i in range(width)]).long()
    return ChannelGroup(width, indices)


@torch.no_grad()
def _holds(model: Any, group: ChannelGroup, images: Tensor) -> bool:
    """Whether cutting some channels gives what silencing them gives.

    The trace knows nothing of padded shortcuts, shuffles, heads or statistics across channels.
    """
    order = torch.randperm(group.width, generator=torch.Generator().manual_seed(0))
    plan = plan_for([(group, order[: (group.width // 3) | 1].tolist())])
    smaller, silenced = copy.deepcopy(model), copy.deepcopy(model)
    apply_plan(smaller.network, plan)
    for name in group.readers:
        silenced.network.get_submodule(name).weight[:, plan[name]["in"]] = 0
    cut, masked = all_values(smaller(images)), all_values(silenced(images))
    change = (masked - all_values(model(images))).norm()
    return cut.shape == masked.shape and (cut - masked).norm() <= 0.02 * change + 1e-5 * cut.norm()


def find_channel_groups(
    model: Any, layers: Mapping[str, TracedLayer], images: Tensor
) -> list[ChannelGroup]:
    """Those of ``model.network`` that can be cut. ``model`` is a copy, in evaluation mode."""
    import torch_pruning

    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        graph = torch_pruning.DependencyGraph().build_dependency(
            model.requires_grad_(),
            images,
            lambda f, x: [one for one in tensors_of(f(x)) if one.requires_grad],
            verbose=False,
        )
    names = {layer: name for name, layer in model.network.named_modules()}
    groups: list[ChannelGroup] = []
    taken: set[tuple[str, str, int]] = set()
    for name, layer in layers.items():
        if (name, "out", 0) in taken:
            continue
        with suppress(Exception):  # whatever stops a trace or a trial only rules out this group
            group = _trace_group(graph, layer.module, names)
            own = {(*key, i) for key, at in group.indices.items() for i in at.flatten().tolist()}
            readers = [layers[reader] for reader in group.readers]
            if (
                readers
                and all(one.is_plain and getattr(one.module, "groups", 1) == 1 for one in readers)
                and taken.isdisjoint(own)
                and _holds(model, group, images)
            ):
                groups.append(group)
                taken |= own
    return groups
