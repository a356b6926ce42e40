"""Choose channels greedily, by the error that they cost for each multiply-accumulate saved."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.channel_groups import ChannelGroup, plan_for
from deepinv.compression.pruning.layers import TracedLayer, patches, regression, watching
from deepinv.distributed.group import Group
from deepinv.models.channel_plan import Plan

DAMPING = 0.01


class Saliency:
    """What a layer loses with some inputs, if it is refitted on the rest (Hassibi et al. 1993).

    With inverse Gram matrix P, and weights A that are scaled by what each output
    matters, losing the columns S costs trace(A_S P_SS^-1 A_S^T).
    """

    def __init__(self, weights: Tensor, gram: Tensor, kernel: int) -> None:
        self._weights, self._kernel = weights.clone(), kernel
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))

    def _columns(self, inputs: Tensor) -> Tensor:
        columns = inputs[..., None] * self._kernel + torch.arange(self._kernel)
        return columns.flatten(-2).to(self._weights.device)

    def costs(self, inputs: Tensor) -> Tensor:
        """For each row of input indices."""
        columns = self._columns(inputs)
        weights = self._weights.T[columns]
        blocks = self._inverse[columns[:, :, None], columns[:, None, :]]
        return (
            torch.linalg.solve(blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1).cpu()
        )

    def drop(self, inputs: Tensor) -> None:
        columns = self._columns(inputs.flatten())
        update = torch.linalg.solve(self._inverse[columns][:, columns], self._inverse[columns])
        self._weights -= self._weights[:, columns] @ update
        self._inverse -= self._inverse[:, columns] @ update


def measure_saliency(
    model: nn.Module, layers: Mapping[str, TracedLayer], batches: Iterable[Tensor], group: Group
) -> dict[str, Saliency]:
    """Errors count for each value, after the layer's BatchNorm, or else relative to its output.

    Their effect on the logits is a worse guide: synthetic images are all easy for the model, which
    makes its last layers look redundant.
    """
    modules = {name: layer.module for name, layer in layers.items()}
    fits = {name: regression(module) for name, module in modules.items()}
    with torch.no_grad(), watching(modules, lambda k, x, _: fits[k].add(patches(modules[k], x))):
        for images in batches:
            model(images)
    readers = {}
    for name, fit in fits.items():
        fit.finish(group, DAMPING)
        (weights,), (gram,), gain = fit.matrix, fit.gram / fit.rows, layers[name].gain
        if gain is None:
            weights = weights / ((weights @ gram) * weights).sum().sqrt().clamp(min=1e-30)
        else:
            weights = weights * gain[:, None] / len(gain) ** 0.5
        readers[name] = Saliency(weights, gram, modules[name].weight[0, 0].numel())
    return readers


def macs_after(layers: Mapping[str, TracedLayer], dropped: Mapping[ChannelGroup, int]) -> float:
    """The layers' multiply-accumulates, once each group has lost so many channels."""
    left = {name: list(layer.module.weight.shape[:2]) for name, layer in layers.items()}
    for group, count in dropped.items():
        for (name, side), indices in group.indices.items():
            if name in left:
                left[name][side == "in"] -= count * indices.shape[1]
    return sum(
        layer.macs * left[name][0] * left[name][1] / layer.module.weight.shape[:2].numel()
        for name, layer in layers.items()
    )


def choose(
    groups: Sequence[ChannelGroup],
    readers: Mapping[str, Saliency],
    layers: Mapping[str, TracedLayer],
    saving: float,
) -> Plan:
    """Drop channels until ``saving`` multiply-accumulates are gone."""
    alive = {group: torch.arange(group.width) for group in groups}
    lost = dict.fromkeys(groups, 0)
    costs: dict[ChannelGroup, Tensor] = {}
    goal = macs_after(layers, lost) - saving
    while (now := macs_after(layers, lost)) > goal:
        offers = []
        for group, channels in alive.items():
            if (spare := len(channels) - group.fewest) <= 0:
                continue
            if group not in costs:
                costs[group] = torch.stack(
                    [readers[k].costs(group.indices[k, "in"][channels]) for k in group.readers]
                ).sum(0)
            each = now - macs_after(layers, lost | {group: lost[group] + 1})
            count = min(spare, max(1, min(group.width // 32, int((now - goal) / each))))
            cheapest = costs[group].topk(count, largest=False)
            offers.append((float(cheapest.values.mean()) / each, group, channels[cheapest.indices]))
        _, group, chosen = min(offers, key=lambda offer: offer[0])
        for name in group.readers:
            readers[name].drop(group.indices[name, "in"][chosen])
        alive[group] = alive[group][~torch.isin(alive[group], chosen)]
        lost[group] += len(chosen)
        costs = {k: v for k, v in costs.items() if set(k.readers).isdisjoint(group.readers)}
    return plan_for(
        (group, sorted(set(range(group.width)) - set(channels.tolist())))
        for group, channels in alive.items()
    )
