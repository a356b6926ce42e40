"""The Jacobian of some outputs of some samples by the parameters, by layers where it can be."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.derivatives.mode import graph_of
from deepinv.derivatives.samples import PerSample
from deepinv.modules.channels import upcast
from deepinv.tangent_kernel.contraction import Rows
from deepinv.tangent_kernel.passes import Collector, Pulls, collect
from deepinv.tangent_kernel.uses import Uses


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
    nodes = graph_of(output)
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise RuntimeError(
            "reentrant checkpointing hides its parameters. Pass use_reentrant=False to checkpoint"
        )
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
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
        except RuntimeError:
            if not (self._channels_last or self._fold):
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
        pulls = Pulls(output, [use for use in uses.found if use.parameters - others])
        chosen = {i: parameters[i] for use in pulls.uses for i in use.parameters - others}
        like = upcast(output.new_zeros(len(outputs), len(x)))
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            collector = Collector(pulls.uses, chosen, like, len(outputs) ** (1 + self._full))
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
