"""Share a cut between the groups, by the damage that it does for the work that it saves."""

from collections.abc import Iterable, Mapping

from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import TracedLayer, Weighted

Cuts = dict[ChannelGroup, int]  # how many channels each group loses
Damage = Mapping[ChannelGroup, Mapping[int, float]]  # for each group, that of each possible cut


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


def _cut_greedily(damage: Damage, layers: Mapping[str, TracedLayer], goal: float) -> Cuts:
    """Take the cut with the least damage for each MAC saved, until at most ``goal`` are left."""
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
        cuts_then = cuts_now | {group: cuts[group] + 1}
        return macs_after(layers_of[group], cuts_now) - macs_after(layers_of[group], cuts_then)

    channel_savings = {group: saving_of_one_channel(group) for group in damage}
    excess = macs_after(layers, cuts) - goal
    while excess > 0:
        prices = {}
        for group, damage_by_cut in damage.items():
            for cut in damage_by_cut:
                if cut > cuts[group]:
                    added_damage = damage_by_cut[cut] - damage_by_cut[cuts[group]]
                    saving = channel_savings[group] * (cut - cuts[group])
                    # A saving beyond the goal is worth nothing, so the last cut is the mildest.
                    prices[group, cut] = added_damage / min(saving, excess)
        group, cut = min(prices, key=lambda offer: prices[offer])
        cuts[group] = cut
        for neighbour in neighbours[group]:
            channel_savings[neighbour] = saving_of_one_channel(neighbour)
        excess = macs_after(layers, cuts) - goal
    return cuts


def allocate(damage: Damage, layers: Mapping[str, TracedLayer], saving: float) -> Cuts:
    """Cuts that save at least ``saving`` multiply-accumulates, with little damage."""
    goal = macs_after(layers, {}) - saving
    cuts = _cut_greedily(damage, layers, goal)
    # The last cut may have overshot. Give channels back, first where they cost most.
    for group in sorted(cuts, key=lambda group: -damage[group][cuts[group]]):
        for cut in damage[group]:
            if cut < cuts[group] and macs_after(layers, cuts | {group: cut}) <= goal:
                cuts[group] = cut
                break
    return cuts
