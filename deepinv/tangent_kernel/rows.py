"""The Jacobian of some outputs of some samples by the parameters, by layers where it can be."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.derivatives.samples import PerSample, agree, noise_like
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.modules.channels import per_channel, upcast
from deepinv.modules.outputs import graph_of, leaves_of
from deepinv.tangent_kernel.contraction import (
    Factors,
    Rows,
    factors_are_cheaper,
    factors_are_smaller,
)
from deepinv.tangent_kernel.uses import (
    Rule,
    Use,
    Uses,
    bias_rule,
    gradient_factor,
    input_factor,
    weight_rule,
)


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


class _Pulls:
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


class _Collector:
    """Fills the Jacobian's rows for the parameters in ``chosen``, output by output."""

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


def collect(pulls: _Pulls, collector: _Collector, units: Tensor) -> set[int]:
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


def counted_parameters(model: nn.Module) -> list[Tensor]:
    parameters: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if not parameters:
        raise ValueError(
            "the model has no parameter that requires grad, so its tangent kernel is empty. Pass "
            "a module, and call requires_grad_() on the parameters to count"
        )
    if any(weight.is_complex() for weight in parameters):
        raise ValueError(
            "the tangent kernel is that of real parameters, and the model has a complex one. Hold "
            "it as torch.view_as_real gives it, or call requires_grad_(False) on it"
        )
    return parameters


def parameters_in_graph(output: Tensor, parameters: Sequence[Tensor]) -> set[int]:
    if any(node.name() == "CheckpointFunctionBackward" for node in graph_of(output)):
        raise RuntimeError(
            "reentrant checkpointing hides its parameters. Pass use_reentrant=False to checkpoint"
        )
    leaves = leaves_of(output)
    return {index for index, weight in enumerate(parameters) if id(weight) in leaves}


def sample_gradients(
    function: PerSample, x: Tensor, outputs: range, parameters: Sequence[Tensor]
) -> Iterator[tuple[int, int, Sequence[Tensor]]]:
    """The way that always works: a pass for each sample and output, whose places these are."""
    for sample in range(len(x)):
        values = function(x[sample : sample + 1])[1][0]
        for place, index in enumerate(outputs):
            if values.requires_grad:
                found = torch.autograd.grad(
                    values[index], parameters, None, True, materialize_grads=True
                )
                yield sample, place, found


class Jacobian:
    """The rows of ``function`` for any batch. ``x`` is an example."""

    def __init__(self, function: PerSample, x: Tensor, full: bool) -> None:
        self._function, self._full = function, full
        self._parameters = counted_parameters(function.model)
        self._channels_last = self._fold = True
        output, uses = self._traced(x[:1])
        others = parameters_in_graph(output, self._parameters) | uses.crossed
        sizes = [weight.nbytes for weight in self._parameters]
        for use in uses.found:
            if use.geometry and use.weight not in (None, *others) and use.positions(1) == 1:
                sizes[use.weight] = use.input.nbytes + use.width * use.input.element_size()  # type: ignore[index]
        # About what one sample takes while it is worked on, and each of its rows afterwards.
        self.sample_bytes = 4 * sum(use.input.nbytes for use in uses.found) + 1
        self.row_bytes = sum(sizes)

    def _traced(self, x: Tensor) -> tuple[Tensor, Uses]:
        """Channels-last and folded, until the model objects, as one that calls ``view`` does."""
        uses = Uses(self._parameters, self._channels_last, self._fold)
        try:
            output = self._function(x, uses)[1]
            if not (uses.folded and uses.touches_graph):
                return output, uses
        except RuntimeError as error:
            if is_hardware_error(error) or not (self._channels_last or self._fold):
                raise
        if self._channels_last and not (uses.folded and uses.touches_graph):
            self._channels_last = False
        else:
            self._fold = False
        return self._traced(x)

    def rows(self, x: Tensor, outputs: range) -> Rows:
        """Parameters that no output depends on may be missing."""
        (output, uses), parameters = self._traced(x), self._parameters
        others = parameters_in_graph(output, parameters) | uses.crossed
        others |= {i for use in uses.found if use.shape[0] % len(x) for i in use.parameters}
        pulls = _Pulls(output, [use for use in uses.found if use.parameters - others])
        chosen = {i: parameters[i] for use in pulls.uses for i in use.parameters - others}
        like = upcast(output.new_zeros(len(outputs), len(x)))
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            collector = _Collector(pulls.uses, chosen, like, len(outputs) ** (1 + self._full))
            if chosen:
                margins = outputs.start, output.shape[1] - outputs.stop
                units = nn.functional.pad(torch.eye(len(outputs)).to(output), margins)
                others |= collect(pulls, collector, units[:, None].expand(-1, len(x), -1))
        rows = collector.rows
        del output, uses, pulls, collector
        if others:
            for index in others - rows.columns.keys():
                rows.apart[index] = like.new_zeros(*like.shape, parameters[index].numel())
            parts: Any = rows.parts()
            weights = [parameters[index] for index in sorted(others)]
            for sample, place, found in sample_gradients(self._function, x, outputs, weights):
                for index, gradient in zip(sorted(others), found, strict=True):
                    parts[index][place, sample] = gradient.to_dense().flatten()
        return rows
