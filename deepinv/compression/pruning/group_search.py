"""Find the groups of channels that can be cut, and say why the others cannot."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares import WIDEST
from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.dependency_graph import DependencyGraph
from deepinv.compression.pruning.layers import TracedLayer
from deepinv.compression.pruning.trial_cuts import described, trial_failure
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.statistics.layers import has_running_statistics

_SHUFFLED_PARTS = (2, 3, 4, 8)  # the numbers of groups in the published ShuffleNets


class Obstacle(NamedTuple):
    """Why the output channels of a layer cannot be cut.

    ``macs`` are the multiply-accumulates of the layers that write or read those channels.
    """

    layer: str
    reason: str
    macs: int

    @classmethod
    def of(cls, group: ChannelGroup, reason: str, layers: Mapping[str, TracedLayer]) -> "Obstacle":
        macs = sum(layers[name].macs for name in group.members if name in layers)
        return cls(group.members[0], reason, macs)


def _places(group: ChannelGroup) -> set[tuple[str, str, int]]:
    """Every layer, side and index at which the group has a channel."""
    return {
        (name, side, index)
        for (name, side), indices in group.indices.items()
        for index in indices.flatten().tolist()
    }


def _why_not_refittable(
    group: ChannelGroup, layers: Mapping[str, TracedLayer], network: nn.Module
) -> str | None:
    """What keeps the group's readers from being refitted on fewer channels, if anything does."""
    if not group.readers:
        return "no convolution or linear layer reads them"
    for name in group.readers:
        layer = layers.get(name)
        if layer is None:
            fault = "is no convolution or linear layer"
        elif layer.width > WIDEST:
            fault = f"has over {WIDEST:,} weights for each output"
        elif not layer.is_plain:
            fault = "runs more than once or is no plain product with weights of its own"
        elif getattr(layer.module, "groups", 1) > 1:
            fault = "is a grouped convolution"
        else:
            continue
        return f"{described(network, name)} reads them, and {fault}"
    return None


def _traced_groups(
    model: Any, layers: Mapping[str, TracedLayer], images: Tensor
) -> tuple[list[ChannelGroup], list[Obstacle]]:
    """The groups that are worth a trial cut. No two of them share a channel."""
    graph = DependencyGraph(model, layers, images)
    groups = []
    obstacles = []
    taken: set[tuple[str, str, int]] = set()
    for name, layer in layers.items():
        if (name, "out", 0) in taken:
            continue
        try:
            group = graph.group_of(name)
        except Exception as error:  # the library may raise anything at an unusual operator
            if is_hardware_error(error):
                raise
            reason = "they cannot be followed through the operators after it"
            obstacles.append(Obstacle(name, reason, layer.macs))
            continue
        fault = _why_not_refittable(group, layers, model.network)
        if fault is not None:
            obstacles.append(Obstacle.of(group, fault, layers))
        elif taken.isdisjoint(_places(group)):
            groups.append(group)
            taken |= _places(group)
    return [group for group in groups if len(group.cuts) > 1], obstacles


def _trial_failures(
    model: Any, groups: Sequence[ChannelGroup], images: Tensor
) -> dict[ChannelGroup, str]:
    """The groups that fail, and how. All are tried at once, and a set that fails is halved."""
    if not groups:
        return {}
    failure = trial_failure(model, groups, images)
    if failure is None:
        return {}
    if len(groups) == 1:
        return {groups[0]: failure}
    half = len(groups) // 2
    in_first_half = _trial_failures(model, groups[:half], images)
    in_second_half = _trial_failures(model, groups[half:], images)
    return in_first_half | in_second_half


def _shuffled_forms(group: ChannelGroup, layers: Collection[str]) -> Iterator[ChannelGroup]:
    """The forms that ``group`` would have with a channel shuffle before one of its ``layers``.

    A shuffle interleaves equal parts, so it still works once each part has lost the same channel.
    """
    keys = list(group.indices)
    # The shuffle may come before any convolution or linear layer but the first, which writes them.
    shuffle_steps = [step for step, (name, _) in enumerate(keys) if step > 0 and name in layers]
    channels = torch.arange(group.width)
    for part_count, shuffle_step in product(_SHUFFLED_PARTS, shuffle_steps):
        if group.width % part_count != 0 or group.width <= 2 * part_count:
            continue
        # Both are (channels of a part, parts): row c says where channel c of every part is.
        before_shuffle = channels.view(part_count, -1).T
        after_shuffle = channels.view(-1, part_count)
        indices = {}
        for step, key in enumerate(keys):
            tied_channels = before_shuffle if step < shuffle_step else after_shuffle
            indices[key] = group.indices[key][tied_channels].flatten(1)
        yield ChannelGroup(group.width // part_count, indices)


def _working_shuffled_form(
    model: Any, group: ChannelGroup, layers: Collection[str], images: Tensor
) -> ChannelGroup | None:
    """A form of the failed ``group`` that passes its trial, if a shuffle was what it failed on."""
    if len(group.readers) == 1:
        for form in _shuffled_forms(group, layers):
            if trial_failure(model, [form], images) is None:
                return form
    return None


def _with_likely_cause(
    failure: str, group: ChannelGroup, layers: Collection[str], network: nn.Module
) -> str:
    """The text of ``failure``, with a member that may mix the channels, as a GroupNorm does."""
    suspects = [
        described(network, name)
        for name in group.members
        if name not in layers and not has_running_statistics(network.get_submodule(name))
    ]
    if not suspects or any(suspect in failure for suspect in suspects):
        return failure
    return f"they pass through {suspects[0]}, and {failure}"


def find_channel_groups(
    model: Any, layers: Mapping[str, TracedLayer], images: Tensor
) -> tuple[list[ChannelGroup], list[Obstacle]]:
    """The groups of ``model.network`` that can be cut, and what prevents the others.

    ``model`` is a copy, in evaluation mode.
    """
    candidates, obstacles = _traced_groups(model, layers, images)
    failures = _trial_failures(model, candidates, images)
    groups = [group for group in candidates if group not in failures]
    for group, failure in failures.items():
        shuffled = _working_shuffled_form(model, group, layers, images)
        if shuffled is not None:
            groups.append(shuffled)
        else:
            reason = _with_likely_cause(failure, group, layers, model.network)
            obstacles.append(Obstacle.of(group, reason, layers))
    return groups, obstacles
