"""Measure how far quantizers move a graph's outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.graph import Arrays, Graph
from deepinv.compression.quantization.probe import Probe
from deepinv.distributed.collectives import all_gather_objects
from deepinv.models.outputs.channels import Channels

# The number of views that give each channel of the outputs its scale. No trial has fewer.
_SCALE_VIEWS = 8


class Measure(NamedTuple):
    """How a graph's outputs are compared with the float graph's.

    ``loss`` takes the graph's outputs and then the float graph's, and gives each image's loss.
    ``compared`` picks from one graph's outputs the tensors for the channel error (``Channels``).
    """

    loss: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]
    compared: Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Damage(NamedTuple):
    """The mean loss of a graph, and its outputs' channel error."""

    loss: float
    error: float


class _BatchDamage(NamedTuple):
    loss: float
    counts: list[Tensor]  # for each compared tensor, the sums from which its channel error follows


def _outputs(graph: Graph, batches: Sequence[Arrays]) -> list[list[Tensor]]:
    """For each batch, the graph's outputs."""
    probe = Probe(graph, graph.outputs)
    return [[torch.from_numpy(output) for output in probe(batch).values()] for batch in batches]


class DamageMeter:
    """Compares graphs with ``reference`` on a few views. Every rank must make the same calls."""

    def __init__(self, reference: Graph, calibration: Calibration, measure: Measure) -> None:
        self._measure = measure
        self._group = calibration.world.host_group
        self._batches = list(calibration.batches("sensitivity", calibration.trial_views))
        self._expected = _outputs(reference, self._batches)
        # All ranks take the channels' scales from the same views, which are the first.
        starts = calibration.starts(_SCALE_VIEWS)
        local_outputs = dict(zip(starts, self._expected, strict=False))
        outputs_by_start: dict[int, list[Tensor]] = {}
        for rank_outputs in all_gather_objects(local_outputs, self._group):
            outputs_by_start.update(rank_outputs)
        by_batch = [measure.compared(outputs_by_start[start]) for start in sorted(outputs_by_start)]
        self._channels = [Channels.of(torch.cat(parts)) for parts in zip(*by_batch, strict=True)]

    def _compare(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> _BatchDamage:
        compared = self._measure.compared
        tensors = zip(self._channels, compared(outputs), compared(expected), strict=True)
        counts = [channels.counts(x, reference).mean(0) for channels, x, reference in tensors]
        loss = self._measure.loss(outputs, expected).float().mean()
        return _BatchDamage(float(loss), counts)

    def __call__(self, graph: Graph) -> Damage:
        pairs = zip(_outputs(graph, self._batches), self._expected, strict=True)
        local_batches = [self._compare(outputs, expected) for outputs, expected in pairs]
        by_rank = all_gather_objects(local_batches, self._group)
        batches = [batch for rank_batches in by_rank for batch in rank_batches]
        batches.sort(key=lambda batch: batch.loss)  # so the sums do not depend on the ranks
        errors = []
        for index, channels in enumerate(self._channels):
            counts = torch.stack([batch.counts[index] for batch in batches])
            errors.append(channels.error(counts.double().mean(0)))
        loss = sum(batch.loss for batch in batches) / len(batches)
        return Damage(loss, error=float(max(errors)))
