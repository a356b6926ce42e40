"""The backward passes of one batch, and the rows that the known layers get from them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinv.derivatives.mode import graph_of
from deepinv.derivatives.samples import agree, noise_like
from deepinv.modules.channels import per_channel, upcast
from deepinv.tangent_kernel.contraction import (
    Factors,
    Rows,
    factors_are_cheaper,
    factors_are_smaller,
)
from deepinv.tangent_kernel.rules import Rule, bias_rule, gradient_factor, input_factor, weight_rule
from deepinv.tangent_kernel.uses import Use


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks for huge pages, whose first touch can be ten times cheaper."""
    if like.is_cpu:
        return torch.from_numpy(np.empty(shape, like.numpy().dtype)).zero_()
    return like.new_zeros(shape)


def _reached(output: Tensor, uses: list[Use]) -> tuple[list[Use], list[Use]]:
    """The uses that ``output`` depends on, and those of them that come after no other."""
    nodes = graph_of(output)
    uses = [use for use in uses if use.edge.node in nodes]
    parents = {node: [one for one, _ in node.next_functions if one is not None] for node in nodes}
    own, later = {use.edge.node for use in uses}, set()
    for node in TopologicalSorter(parents).static_order():
        if any(one in own or one in later for one in parents[node]):
            later.add(node)
    return uses, [use for use in uses if use.edge.node not in later]


class Pulls:
    """Backward passes that hand each use its gradient while that is still in the cache."""

    def __init__(self, output: Tensor, uses: list[Use]) -> None:
        self._output = output
        self.uses, self._first = _reached(output, uses)

    def run(self, vectors: Tensor, take: Callable[[Use, Tensor], None]) -> None:
        def hook(use: Use, gradients: Sequence[Tensor | None]) -> None:
            if (gradient := gradients[use.edge.output_nr]) is not None:
                take(use, upcast(gradient))

        with ExitStack() as hooks:
            for use in self.uses:
                if use not in self._first:
                    hooks.enter_context(use.edge.node.register_prehook(partial(hook, use)))
            edges = [use.edge for use in self._first]
            found = torch.autograd.grad(self._output, edges, vectors, True, allow_unused=True)
        for use, gradient in zip(self._first, found, strict=True):
            hook(use, [gradient] * (use.edge.output_nr + 1))


class Collector:
    """The gatherer of per-sample gradients.

    Fills the rows of the parameters in ``chosen``, output by output.
    """

    def __init__(
        self, uses: list[Use], chosen: Mapping[int, Tensor], like: Tensor, pairs: int
    ) -> None:
        """``like`` is (outputs, samples), in the dtype of the rows."""
        self._count, self._shapes = like.shape[1], {k: v.shape for k, v in chosen.items()}
        self._places: dict[Use, slice] = {}
        self._rules: dict[Use, list[tuple[int, Rule, Tensor | None]]] = {use: [] for use in uses}
        columns: dict[int, slice] = {}
        apart: dict[int, Tensor | Factors] = {}
        end = 0
        for index, weight in sorted(chosen.items()):
            own = [use for use in uses if index in use.parameters]
            if factors := self._factors(index, own, like, pairs):
                apart[index] = factors
                continue
            columns[index], end = slice(end, end + weight.numel()), end + weight.numel()
            for use in own:
                if use.weight == index:
                    self._rules[use].append((index, weight_rule(use, self._count), use.scale))
                if use.bias == index:
                    self._rules[use].append((index, bias_rule(use, self._count), None))
        self.rows = Rows(_zeros(like, *like.shape, end), columns, apart)

    def _factors(self, index: int, uses: list[Use], like: Tensor, pairs: int) -> Factors | None:
        """If they are cheaper or smaller. The positions of several calls line up."""
        kinds = {use.geometry and use.geometry.groups for use in uses}
        if len(kinds) > 1 or not (groups := kinds.pop()) or uses[0].weight != index:
            return None
        ends = [0, *accumulate(use.positions(self._count) for use in uses)]
        wide, narrow = uses[0].width // groups, self._shapes[index][1:].numel()
        paired = factors_are_cheaper(ends[-1], wide, narrow, pairs)
        if not (paired or factors_are_smaller(ends[-1], wide, narrow, len(like))):
            return None
        self._places |= {use: slice(*ends[i : i + 2]) for i, use in enumerate(uses)}
        inputs = torch.cat([input_factor(use, self._count) for use in uses], 2).to(like)
        return Factors(like.new_zeros(*like.shape, groups, ends[-1], wide), inputs, paired)

    def take(self, place: int, use: Use, gradient: Tensor) -> None:
        for index, rule, scale in self._rules[use]:
            values = rule(gradient)
            rows = self.rows.matrix[place, :, self.rows.columns[index]].view(values.shape)
            if scale is None:
                rows += values
            else:
                rows.addcmul_(values, per_channel(scale, values))
        if use in self._places:
            factors: Any = self.rows.apart[use.weight]  # type: ignore[index]
            part = gradient_factor(use, gradient, self._count)
            factors.gradients[place, :, :, self._places[use]] = part


def collect(pulls: Pulls, collector: Collector, units: Tensor) -> set[int]:
    """Pull each of ``units``. Returns the parameters of calls whose first axis is not the samples'.

    A model may put time first, reorder its samples or run a layer on a table. So one more pass
    tests that scaling a sample's outputs scales a random projection of that sample's gradients.
    """
    count, like = units.shape[1], collector.rows.matrix
    sizes = {use.edge: use.shape.numel() // count for use in pulls.uses}
    probe = noise_like(like.new_empty(max(sizes.values())))
    seen = {edge: like.new_zeros(len(units) + 1, count) for edge in sizes}
    speakers = set({use.edge: use for use in pulls.uses}.values())

    def take(place: int, use: Use, gradient: Tensor) -> None:
        if use in speakers:
            values = gradient.movedim(use.axis, -1).reshape(count, -1).to(probe)
            seen[use.edge][place] = values @ probe[: values.shape[1]]
        if place < len(units):
            collector.take(place, use, gradient)

    places = torch.arange(count).to(like)
    scales = (1 - places % 2 * 2) * 2 ** (places // 2 % 13 - 6)
    weights = 2 ** noise_like(like.new_empty(len(units))).round()
    mixed = scales[:, None] * (weights[:, None, None] * units).sum(0)
    for place, vectors in enumerate([*units, mixed.to(units)]):
        pulls.run(vectors, partial(take, place))
    stray = {
        edge
        for edge, values in seen.items()
        if not agree((values[-1] / scales).to(units), (weights @ values[:-1]).to(units))
    }
    return {index for use in pulls.uses if use.edge in stray for index in use.parameters}
