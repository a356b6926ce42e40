"""Share a cut between the groups, by the damage that it does for the work that it saves."""

from collections.abc import Mapping

from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import TracedLayer, Weighted

Cuts = dict[ChannelGroup, int]


def _axis(layer: Weighted, side: str) -> bool:
    """Of the weight. A transposed convolution has its inputs first."""
    is_swapped = getattr(layer, "transposed", False) and getattr(layer, "groups", 1) == 1
    return (side == "in") != is_swapped


def macs_after(layers: Mapping[str, TracedLayer], cuts: Mapping[ChannelGroup, int]) -> float:
    """The layers' multiply-accumulates, once each group has lost so many channels."""
    left = {name: list(layer.module.weight.shape[:2]) for name, layer in layers.items()}
    for group, count in cuts.items():
        for (name, side), indices in group.indices.items() if count else ():
            if name in left:
                left[name][_axis(layers[name].module, side)] -= count * indices.shape[1]
    return sum(
        layer.macs * left[name][0] * left[name][1] / layer.module.weight.shape[:2].numel()
        for name, layer in layers.items()
    )


def allocate(
    damage: Mapping[ChannelGroup, Mapping[int, float]],
    layers: Mapping[str, TracedLayer],
    saving: float,
) -> Cuts:
    """Cuts that save ``saving`` multiply-accumulates. ``damage`` is by group and cut."""
    cuts = dict.fromkeys(damage, 0)
    goal = macs_after(layers, cuts) - saving
    own = {group: {k: layers[k] for k, _ in group.indices if k in layers} for group in damage}
    near = {one: [k for k in damage if not own[k].keys().isdisjoint(own[one])] for one in damage}

    def macs_each(group: ChannelGroup) -> float:
        around = {one: cuts[one] for one in near[group]}
        before = macs_after(own[group], around)
        return before - macs_after(own[group], around | {group: cuts[group] + 1})

    each = {group: macs_each(group) for group in damage}
    while (missing := macs_after(layers, cuts) - goal) > 0:
        # Work beyond the goal is worth nothing, so the last cut is the one that harms least.
        offers = (
            ((harm - by_cut[cuts[one]]) / min(missing, each[one] * (cut - cuts[one])), one, cut)
            for one, by_cut in damage.items()
            for cut, harm in by_cut.items()
            if cut > cuts[one]
        )
        _, group, cuts[group] = min(offers, key=lambda offer: offer[0])
        each |= {one: macs_each(one) for one in near[group]}
    for group in sorted(cuts, key=lambda one: -damage[one][cuts[one]]):  # give back any excess
        fewer = (cut for cut in damage[group] if cut < cuts[group])
        enough = (cut for cut in fewer if macs_after(layers, cuts | {group: cut}) <= goal)
        cuts[group] = next(enough, cuts[group])
    return cuts
