"""Decide how many channels each group loses, by the damage done for the work saved.

A group's *cut* is the number of channels that it loses. The cut's *damage* is the mean squared
error that it causes in the model's output. Work is counted in multiply-accumulates (MACs).
"""

from collections.abc import Iterable, Mapping

from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import TracedLayer, Weighted

Cuts = dict[ChannelGroup, int]  # how many channels each group loses
Damage = Mapping[ChannelGroup, Mapping[int, float]]  # by group, and then by cut


def _weight_axis(layer: Weighted, side: str) -> int:
    """The axis of the weight that shrinks when ``side`` loses channels."""
    has_inputs_first = getattr(layer, "transposed", False) and getattr(layer, "groups", 1) == 1
    input_axis, output_axis = (0, 1) if has_inputs_first else (1, 0)
    return input_axis if side == "in" else output_axis


def macs_after(layers: Mapping[str, TracedLayer], cuts: Mapping[ChannelGroup, int]) -> float:
    """The layers' multiply-accumulates, once each group has lost so many channels."""
    shapes = {name: list(layer.module.weight.shape[:2]) for name, layer in layers.items()}
    for group, cut in cuts.items():
        if cut == 0:
            continue
        for (name, side), indices in group.indices.items():
            if name in layers:
                shapes[name][_weight_axis(layers[name].module, side)] -= cut * indices.shape[1]
    total = 0.0
    for name, layer in layers.items():
        rows, columns = shapes[name]
        total += layer.macs * rows * columns / layer.module.weight.shape[:2].numel()
    return total


def max_saving(layers: Mapping[str, TracedLayer], groups: Iterable[ChannelGroup]) -> float:
    """The multiply-accumulates that go if each of the ``groups`` takes its deepest cut."""
    deepest_cuts = {group: group.cuts[-1] for group in groups}
    return macs_after(layers, {}) - macs_after(layers, deepest_cuts)


def _cut_greedily(damage: Damage, layers: Mapping[str, TracedLayer], max_macs: float) -> Cuts:
    """Take the cut with the least damage for each MAC saved, until at most ``max_macs`` stay."""
    cuts = dict.fromkeys(damage, 0)
    layers_of = {
        group: {name: layers[name] for name in group.members if name in layers} for group in damage
    }
    # Groups that share a layer change each other's savings. A group is its own neighbour.
    neighbours = {
        group: [other for other in damage if layers_of[group].keys() & layers_of[other].keys()]
        for group in damage
    }

    def saving_of_one_channel(group: ChannelGroup) -> float:
        cuts_now = {neighbour: cuts[neighbour] for neighbour in neighbours[group]}
        one_more = cuts_now | {group: cuts[group] + 1}
        return macs_after(layers_of[group], cuts_now) - macs_after(layers_of[group], one_more)

    channel_savings = {group: saving_of_one_channel(group) for group in damage}
    excess = macs_after(layers, cuts) - max_macs
    while excess > 0:
        damage_per_mac = {}
        for group, damage_by_cut in damage.items():
            for cut in damage_by_cut:
                if cut > cuts[group]:
                    added_damage = damage_by_cut[cut] - damage_by_cut[cuts[group]]
                    saving = channel_savings[group] * (cut - cuts[group])
                    # A saving beyond the excess is worth nothing, so the last cut is the mildest.
                    damage_per_mac[group, cut] = added_damage / min(saving, excess)
        group, cut = min(damage_per_mac, key=lambda group_and_cut: damage_per_mac[group_and_cut])
        cuts[group] = cut
        for neighbour in neighbours[group]:
            channel_savings[neighbour] = saving_of_one_channel(neighbour)
        excess = macs_after(layers, cuts) - max_macs
    return cuts


def allocate(damage: Damage, layers: Mapping[str, TracedLayer], saving: float) -> Cuts:
    """Cuts that save at least ``saving`` multiply-accumulates, with little damage."""
    max_macs = macs_after(layers, {}) - saving
    cuts = _cut_greedily(damage, layers, max_macs)
    # The last cut may have overshot. Give channels back, first to the most damaged groups.
    for group in sorted(cuts, key=lambda group: -damage[group][cuts[group]]):
        for cut in damage[group]:
            if cut < cuts[group] and macs_after(layers, cuts | {group: cut}) <= max_macs:
                cuts[group] = cut
                break
    return cuts
