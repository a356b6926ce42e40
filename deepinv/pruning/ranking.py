"""Choose channels greedily, by the error that they cost for each multiply-accumulate saved."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import sum_over_ranks
from deepinv.distributed.group import Group
from deepinv.pruning.bundles import Bundle, plan_for
from deepinv.pruning.layers import Traced, Weighted, geometry, patches, regression, watching
from deepinv.pruning.plan import Plan

DAMPING = 0.01


class Reader:
    """What a layer loses with some inputs, if it is refitted on the rest (Hassibi et al. 1993).

    With inverse Gram matrix P, and weights A that are scaled by the logits' sensitivity to the
    layer's outputs, losing the columns S costs trace(A_S P_SS^-1 A_S^T).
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


def measure_readers(
    model: nn.Module, layers: Mapping[str, Weighted], batches: Iterable[Tensor], group: Group
) -> dict[str, Reader]:
    fits = {name: regression(layer) for name, layer in layers.items()}
    pulls = {name: fit.gram.new_zeros([fit.matrix.shape[1]] * 2) for name, fit in fits.items()}

    def see(name: str, x: Tensor, output: Tensor) -> None:
        def pulled(gradient: Tensor) -> None:
            rows = geometry(layers[name]).rows(gradient)[0]
            pulls[name] += rows.T @ rows

        fits[name].add(patches(layers[name], x.detach()))
        output.register_hook(pulled)

    with watching(layers, see), torch.enable_grad():
        for images in batches:
            logits = model(images.requires_grad_())
            # Along the logits' own spread, which weighs the classes that the image is about.
            direction = (logits - logits.mean(1, keepdim=True)).detach()
            torch.autograd.grad(logits, images, nn.functional.normalize(direction))
    readers = {}
    for name, fit in fits.items():
        fit.finish(group, DAMPING)
        sum_over_ranks(pulls[name], group)
        values, vectors = torch.linalg.eigh(pulls[name])
        weights = (vectors * values.clamp(min=0).sqrt()).T @ fit.matrix[0]
        readers[name] = Reader(weights, fit.gram[0], layers[name].weight[0, 0].numel())
    return readers


def macs_after(layers: Mapping[str, Traced], dropped: Mapping[Bundle, int]) -> float:
    """The layers' multiply-accumulates, once each bundle has lost so many channels."""
    left = {name: list(layer.module.weight.shape[:2]) for name, layer in layers.items()}
    for bundle, count in dropped.items():
        for (name, side), indices in bundle.indices.items():
            if name in left:
                left[name][side == "in"] -= count * indices.shape[1]
    return sum(
        layer.macs * left[name][0] * left[name][1] / layer.module.weight.shape[:2].numel()
        for name, layer in layers.items()
    )


def choose(
    bundles: Sequence[Bundle],
    readers: Mapping[str, Reader],
    layers: Mapping[str, Traced],
    saving: float,
) -> Plan:
    """Drop channels until ``saving`` multiply-accumulates are gone."""
    alive = {bundle: torch.arange(bundle.width) for bundle in bundles}
    lost = dict.fromkeys(bundles, 0)
    costs: dict[Bundle, Tensor] = {}
    goal = macs_after(layers, lost) - saving
    while (now := macs_after(layers, lost)) > goal:
        offers = []
        for bundle, channels in alive.items():
            if (spare := len(channels) - bundle.fewest) <= 0:
                continue
            if bundle not in costs:
                costs[bundle] = torch.stack(
                    [readers[k].costs(bundle.indices[k, "in"][channels]) for k in bundle.readers]
                ).sum(0)
            each = now - macs_after(layers, lost | {bundle: lost[bundle] + 1})
            count = min(spare, max(1, min(bundle.width // 32, int((now - goal) / each))))
            cheapest = costs[bundle].topk(count, largest=False)
            offers.append(
                (float(cheapest.values.mean()) / each, bundle, channels[cheapest.indices])
            )
        _, bundle, chosen = min(offers, key=lambda offer: offer[0])
        for name in bundle.readers:
            readers[name].drop(bundle.indices[name, "in"][chosen])
        alive[bundle] = alive[bundle][~torch.isin(alive[bundle], chosen)]
        lost[bundle] += len(chosen)
        costs = {k: v for k, v in costs.items() if set(k.readers).isdisjoint(bundle.readers)}
    return plan_for(
        (bundle, sorted(set(range(bundle.width)) - set(channels.tolist())))
        for bundle, channels in alive.items()
    )
