"""Find the quantizers that do the most harm, in a number of passes that depth does not change."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.graph import Graph, Probe
from deepinv.distributed.collectives import all_gather_objects

Measure = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Tensor]]

_HALVINGS, _BLOCKS = 12, 4


class Damage(NamedTuple):
    """The mean loss and fidelity of a graph, and its outputs' error relative to their spread."""

    loss: float
    fidelity: float
    error: float


class DamageMeter:
    """Compares graphs with ``reference`` on a few views. Every rank must make the same calls."""

    def __init__(self, reference: Graph, calibration: Calibration, measure: Measure) -> None:
        self._batches = list(calibration.batches("sensitivity", calibration.probe_views))
        self._measure, self._group = measure, calibration.world.group
        self._expected = self._outputs(reference)

    def _outputs(self, graph: Graph) -> list[list[Tensor]]:
        probe = Probe(graph, graph.outputs)
        return [list(map(torch.from_numpy, probe(batch).values())) for batch in self._batches]

    def __call__(self, graph: Graph) -> Damage:
        rows = []
        for outputs, expected in zip(self._outputs(graph), self._expected, strict=True):
            loss, fidelity = (float(one.float().mean()) for one in self._measure(outputs, expected))
            rows.append((loss, fidelity, relative_error(outputs, expected)))
        rows = sorted(row for part in all_gather_objects(rows, self._group) for row in part)
        return Damage(*torch.tensor(rows, dtype=torch.float64).mean(0).tolist())


def relative_error(outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The largest error among the float outputs, relative to that output's spread."""
    errors = [0.0]
    for output, expected in zip(outputs, reference, strict=True):
        if expected.is_floating_point() and output.shape == expected.shape:
            output, expected = output[expected.isfinite()], expected[expected.isfinite()]
            spread = expected - expected.mean() if len(expected) > 1 else expected
            error = (output - expected).norm() / spread.norm().clamp(min=1e-30)
            errors.append(float(error.nan_to_num(torch.inf)))
    return max(errors)


def worst_tensors(
    names: Sequence[str], loss: Callable[[Sequence[str]], float], least: float
) -> list[str]:
    """The tensors whose own ``loss`` is over ``least``, worst first.

    Losses about add up, so blocks of neighbours are measured, and the worst is halved each time.
    """
    size = -(-len(names) // _BLOCKS)
    blocks = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
    losses = {block: loss(block) for block in blocks}
    for _ in range(_HALVINGS):
        suspects = [block for block, own in losses.items() if len(block) > 1 and own > least]
        if not suspects:
            break
        block = max(suspects, key=losses.__getitem__)
        whole, half = losses.pop(block), len(block) // 2
        losses[block[:half]] = first = loss(block[:half])
        losses[block[half:]] = loss(block[half:]) if whole - first > least / 2 else 0.0
    found = {block[0]: own for block, own in losses.items() if len(block) == 1 and own > least}
    return sorted(found, key=lambda name: -found[name])
